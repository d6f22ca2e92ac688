"""Many tasks from one file, under one parent key. docs/batch.md describes the file."""

"""The test harness. docs/testing.md introduces it."""

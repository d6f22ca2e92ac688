"""The program behind --schema and --require-changes. `io/check_runner.py` runs it."""

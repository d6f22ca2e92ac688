"""The daemon: which actors live in which process, and how those processes start and end."""

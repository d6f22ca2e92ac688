"""The journal: the SQLite database of operations, agents, workspaces and usage."""

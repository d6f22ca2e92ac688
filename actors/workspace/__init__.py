"""Workspaces: the directories and git worktrees in which agents work."""

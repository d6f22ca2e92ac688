"""Hooks: the user's commands that run on the events of operations and providers."""

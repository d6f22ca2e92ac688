"""Stored formats, and where they are stored."""

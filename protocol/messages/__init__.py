"""Messages between actors."""

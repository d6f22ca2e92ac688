"""Configuration files, and their errors."""

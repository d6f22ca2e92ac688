"""Compatibility with what a release has stored. tests/fixtures/README.md describes the method."""

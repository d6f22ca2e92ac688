"""Recorded traces: export, redaction, replay and diagrams. None of them needs a daemon."""

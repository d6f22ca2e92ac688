"""Admission: one phase at a time for each agent, and `max_running` turns in all."""

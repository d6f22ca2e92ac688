"""The session: one agent's status, event log, provider adapter and stop escalation."""

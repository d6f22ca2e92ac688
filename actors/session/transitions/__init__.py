"""The session's transitions, by subject. Each function changes a SessionContext.

A `handle_*` function records an event. An `advance_*` function does what the state then allows, and
is idempotent. A module imports only those before it in this list: `permission_requests`, `stop`,
`billing`, `auxiliary`, `agent`, `turns`, `keeper_events`.
"""

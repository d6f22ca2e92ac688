"""The keeper client, in the daemon. All of it runs on the event loop, and must not block."""

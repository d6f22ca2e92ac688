"""The requests that clients send, and the replies and results that they receive."""

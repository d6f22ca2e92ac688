"""Shared definitions: requests, messages, errors, stored formats, configuration and sockets."""

"""The code that runs in a keeper. It imports only the standard library and its own package."""

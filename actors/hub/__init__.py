"""The hub link: carries requests between machines, limited by each principal's permissions."""

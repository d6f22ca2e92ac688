"""What a hub and its members exchange and store."""

"""`corral report`: records (which corral.client.reporting collects) -> model -> page."""

"""`corral top`, the dashboard. docs/top.md describes it."""

"""`corral mcp`: tools with which one agent runs others. See docs/mcp.md."""

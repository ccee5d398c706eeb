"""`zeish mcp`: sandboxes as tools for a model."""

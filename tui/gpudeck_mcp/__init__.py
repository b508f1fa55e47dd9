"""The MCP server, which lets an AI agent use the queue."""

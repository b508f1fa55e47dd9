"""The Python client. Each call is described once, in `calls`, and sent by either client."""

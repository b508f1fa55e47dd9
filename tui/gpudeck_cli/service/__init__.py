"""The broker and the agent as systemd user services."""

"""Runs the broker and the agent as systemd user services."""

"""What the host and each attempt use, and how far each attempt has come."""

"""The agent: it runs a host's attempts and reads its cards."""

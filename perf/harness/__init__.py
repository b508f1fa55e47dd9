"""Real brokers, agents and links on loopback, for the scripts here and for the tests."""

"""Adding and upgrading hosts over ssh."""

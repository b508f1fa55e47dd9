"""The gpudeck command."""

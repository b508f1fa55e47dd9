"""The screen that shows one job in full."""

"""The screen that shows one worker in full."""

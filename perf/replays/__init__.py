"""The trace reader and the scheduling replay of replay.py."""

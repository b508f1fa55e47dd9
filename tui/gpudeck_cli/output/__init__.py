"""Formats the broker's answers as text for people."""

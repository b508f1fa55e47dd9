"""The broker's answers as text for people."""

"""Reads a job's progress from its output: lines.py parses a line, and progress.py the whole."""

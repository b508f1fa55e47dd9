"""The process that owns one attempt and outlives the agent.

It uses the standard library alone, and imports all of it at once: an upgrade may replace these
files while a job runs.
"""

"""This home's own broker and agent, which run in the background."""

"""A job's log, of any size, as a terminal would have drawn it."""

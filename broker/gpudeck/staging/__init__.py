"""A job's files on their way to the broker, and its results on their way back."""

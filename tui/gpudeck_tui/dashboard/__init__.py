"""The main screen: the header, the queue, the workers and the logs."""

"""The broker: it holds the queue and places jobs on cards."""

"""Turns command-line flags into the fields of a job request."""

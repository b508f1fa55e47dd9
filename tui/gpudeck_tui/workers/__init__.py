"""The workers pane."""

"""The log pane and the log screen, which show a log of any size as a terminal would draw it."""

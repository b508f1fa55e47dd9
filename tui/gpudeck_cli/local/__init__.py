"""The local broker and agent, which commands start in the background when no URL is set."""

"""The only writer: decide, commit, publish."""

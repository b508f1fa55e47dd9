"""Everything that the agent says to the broker. It only dials out."""

"""The parts of fleet.py: a long history, a mixed queue, and a crowd of agents and viewers."""

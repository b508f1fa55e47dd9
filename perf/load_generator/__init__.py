"""The parts of fleet.py: a large lab's jobs, simulated agents and viewers, and timed reads."""

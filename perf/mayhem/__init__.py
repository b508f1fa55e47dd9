"""The parts of chaos.py: jobs that keep their own records, the faults, and the verdict."""

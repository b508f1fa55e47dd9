"""The parts of counts.py: a fixed broker, the workloads, and the meter."""

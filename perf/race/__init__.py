"""The parts of bench.py: the contenders, the events that they run, and the chart."""

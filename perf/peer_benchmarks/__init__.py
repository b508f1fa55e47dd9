"""The parts of bench.py: the measurements, the other queues, and the table and chart."""

"""The harness of perf/cockpit.py: a busy cluster, and a terminal to run the cockpit in."""

"""What perf/cockpit.py needs: a busy lab, and a terminal to run the cockpit in."""

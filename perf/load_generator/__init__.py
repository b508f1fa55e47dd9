"""The simulated lab of fleet.py and cockpit.py: its jobs, history, agents, viewers and reads."""

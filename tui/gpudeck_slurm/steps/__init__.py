"""Runs a step, which is one `srun` inside a job.

plan.py    chooses the step's hosts, and reserves CPUs and cards on them
orders.py  builds each host's order: the command, and every task's variables and streams
run.py     starts a runner on each host, and relays input, output and signals
"""

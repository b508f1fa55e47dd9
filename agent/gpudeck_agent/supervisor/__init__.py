"""The supervisor: the process that owns one attempt, from starting its job to recording its end.

A supervisor outlives the agent, so a job survives the agent's restart or upgrade. The two share
only the attempt's folder. This package uses the standard library alone, so that it is small and can
run on a Slurm node. It imports all of itself at once, since an upgrade may replace these files
while a job runs.

main.py                 the entry points: the fork server, or a single attempt on a Slurm node
lifecycle.py            one attempt from start to end; read this first
plan.py                 what a supervisor is told to do
journal.py              the files by which it reports to the agent and takes the agent's orders
launch.py               starts the job's first process; ports.py gives it a port
monitor.py              WHEN a job is signalled: stop orders, signal orders, time limits, leftovers
signals.py              HOW a job is signalled: one signal, or the stages of a stop
signal_targets.py       WHICH of a job's processes get a signal
container_processes.py  finds a container's processes from the host
output.py               copies the job's output to its log
privileges.py           with --run-as-owner: all that passes from root to an owner
scopes.py               with --run-as-owner: the scope that limits a job's devices and memory
job_units.py            a scope for every job, and the count of the kernel's kills in it
tunnels.py              answers the agent's tunnels, whose format is in frames.py
terminal.py             the job's pseudo-terminal, and the clients that are attached to it
session.py              the process behind one tunnel: a command, a port, sshd.py or stacks.py
step.py                 a program of its own: runs the tasks of one `srun` on one host
system.py               processes, pipes and clean-up, on Linux and macOS
"""

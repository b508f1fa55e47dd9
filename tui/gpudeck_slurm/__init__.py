"""Slurm's commands as a thin client of gpudeck's API, for scripts and tools written for Slurm.

main.py           runs one command, and turns its errors into Slurm's exit code
install.py        writes the commands into a folder, as shell scripts
commands/         a module for each command

What the commands share:
messages.py       errors, warnings and the version line
hostlist.py       the notation gpu[1-3]
option_values.py  reads times, sizes, GPUs and other values of options
partitions.py     maps partitions to the tags of hosts
selection.py      finds jobs by Slurm's ids and filters

For sbatch and srun:
job_options.py    reads their options, and says which are honoured, harmless or refused
batch_script.py   reads a script and its #SBATCH lines
job_request.py    turns the options into a request, and submits the request
resources.py      works out a job's hosts, and its CPUs, GPUs and memory on each
dependencies.py   finds the jobs that --dependency names
steps/            runs srun inside a job

For the commands that list and change jobs:
flags.py          reads their command lines
records.py        a job in Slurm's terms
nodes.py          a host in Slurm's terms
formats.py        durations, times and sizes, and the tables of squeue and sinfo
reports.py        the tables of sacct, sacctmgr and sshare

The broker's side of a Slurm job is in gpudeck/models/slurm.py and gpudeck/slurm_tasks.py.
"""

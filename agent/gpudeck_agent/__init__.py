"""The agent, which runs a worker's share of the jobs and reports the worker's state to the broker.

main.py             puts the parts together
agent.py            the reconcile loop; read this first
senders.py          sends heartbeats, reports and logs, through broker_client.py
broker_requests.py  carries out fetches and orders for signals, and has probes.py answer probes
tunnels.py          passes a tunnel's frames between the broker and a supervisor
runner.py           takes each attempt from its assignment to its end
attempts.py         the attempts in memory; attempt_folder.py has their format on disk
deleted_attempts.py finds the attempts whose folders went while the agent was down
planning.py         turns an assignment into a supervisor's plan
batch_jobs.py       what a job from `sbatch` or `srun` adds to its plan
multi_node.py       a task's start barrier and variables; network.py has the host's address
staging.py          downloads a job's files; job_folders.py keeps what jobs write
transfers.py        brings a parent's outputs, or a checkpoint, from another host
owners.py           the one way to touch a job's files or start a process for it: as its owner
job_storage.py      gives each owner's jobs their folders; root_setup.py readies a root agent
monitoring.py       measures the host and its jobs, with gpus/
output_follower.py  reads each job's output for progress, metrics and errors, with log_parsing/
card_inspection.py  checks a job's cards after its end, and blames a failure on a faulty one
listening_ports.py  finds the ports that each job listens on
ctest.py            predicts a ctest command's run time for the preflight
settings.py         the config file's tables; threads.py and open_files.py serve every part
executors/          where a supervisor runs: on this host, with a container, or in Slurm
supervisor/         the process that owns one job, signals it, and outlives the agent
"""

"""The executors, which decide where an attempt runs: on this host, in a container, or in Slurm."""

"""Where an attempt runs: a local process, a container, or Slurm."""

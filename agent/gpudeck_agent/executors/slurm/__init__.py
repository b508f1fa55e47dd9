"""The Slurm executor, which presents a partition as a worker and runs its jobs through sbatch."""

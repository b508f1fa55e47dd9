"""Shows a Slurm partition as a worker, and runs its jobs through sbatch."""

from tests.support.slurm import slurm, slurm_daemons  # noqa: F401

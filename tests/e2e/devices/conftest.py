from tests.support.containers import podman  # noqa: F401
from tests.support.nvml import driver  # noqa: F401
from tests.support.slurm import slurm, slurm_daemons  # noqa: F401

"""Runs one of Slurm's commands: `python -m gpudeck_slurm squeue --me`."""

import signal
import sys
from collections.abc import Sequence
from importlib import import_module

from gpudeck.errors import GpudeckError
from gpudeck.stdio import discard_stdout, prepare_streams
from gpudeck_slurm.messages import print_error

COMMANDS = (
    "sacct",
    "sacctmgr",
    "sbatch",
    "scancel",
    "scontrol",
    "sinfo",
    "squeue",
    "srun",
    "sshare",
)


def run(command: str, argv: Sequence[str]) -> int:
    """Run a command and return its exit code, which is 1 after any error, as with Slurm."""
    prepare_streams()
    try:
        try:
            code: int = import_module(f"gpudeck_slurm.commands.{command}").main(list(argv))
            return code
        finally:
            sys.stdout.flush()
    except GpudeckError as error:
        print_error(command, str(error))
        return 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:
        discard_stdout()
        return 128 + signal.SIGPIPE
    except OSError as error:
        discard_stdout()
        print_error(command, f"{error.filename or 'Input or output'}: {error.strerror or error}")
        return 1

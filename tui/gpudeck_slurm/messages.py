"""The errors, warnings and version line that all commands print, in Slurm's forms.

Tools that call Slurm look for these forms, such as "sbatch: error:" and "slurm 22.05".
"""

import sys
from collections.abc import Iterable

from gpudeck.ansi import one_line
from gpudeck.errors import GpudeckError
from gpudeck.version import __version__

SLURM_VERSION = "22.05.8"
"""The release of Slurm whose formats the commands follow."""
VERSION_LINE = f"slurm {SLURM_VERSION} (gpudeck {__version__})"


def print_error(command: str, text: str) -> None:
    print(f"{command}: error: {one_line(text)}", file=sys.stderr)


def print_warnings(command: str, warnings: Iterable[str]) -> None:
    for warning in warnings:
        print(f"{command}: warning: {one_line(warning)}", file=sys.stderr)


def unsupported(option: str, advice: str) -> GpudeckError:
    """Make the error that refuses an option by name."""
    return GpudeckError(f"--{option} is not supported: {advice}.")

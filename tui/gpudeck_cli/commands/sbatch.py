"""`gpudeck sbatch`: Slurm's `sbatch`, for those who do not want Slurm's commands on their PATH."""

from argparse import Namespace
from collections.abc import Sequence
from functools import partial

from gpudeck_cli.commands import Command
from gpudeck_cli.connect import find_broker
from gpudeck_cli.parser import Parser


class SbatchCommand(Command):
    """Queue a Slurm batch script, with the options of Slurm's sbatch.

    Flags override SBATCH_* variables, which override the script's #SBATCH lines. The job finds
    srun, squeue and the other Slurm commands on its PATH. --usage lists the options.
    """

    examples = """
    gpudeck sbatch train.sbatch
    gpudeck sbatch --gpus 2 --time 4:00:00 --array 0-9%2 train.sbatch
    gpudeck sbatch --dependency afterok:7 --wrap 'python eval.py'
    """

    def add_arguments(self, parser: Parser) -> None:
        parser.usage = "gpudeck sbatch [OPTION ...] [SCRIPT [ARGUMENT ...]]"

    def read(self, parser: Parser, words: Sequence[str], into: Namespace) -> Namespace:
        """Leave all to sbatch's own parser, but for a first --url or --help."""
        first = words[0] if words else ""
        own_count = 2 if first == "--url" else int(first.startswith(("--url=", "--help", "-h")))
        args = parser.read(words[:own_count], into)
        args.words = list(words[own_count:])
        return args

    def run(self, args: Namespace) -> int:
        from gpudeck_slurm.commands import sbatch

        return sbatch.main(args.words, partial(find_broker, args.url, "worker"))

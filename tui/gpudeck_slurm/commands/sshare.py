"""Lists no shares, since gpudeck ties no user to an account; `gpudeck usage` has each one's use.

Snakemake runs this after sacctmgr to check an account, and stops if there is no such command.
"""

from gpudeck_slurm.flags import Flag, Flags
from gpudeck_slurm.reports import REPORT_FLAGS, ReportField, print_report

_FLAGS = (
    *REPORT_FLAGS,
    Flag("o format", "FIELDS"),
    Flag("A accounts u users", "NAMES"),
    Flag("U Users a all l long"),
)


def main(argv: list[str]) -> int:
    flags = Flags("sshare", __doc__, _FLAGS, argv)
    print_report([ReportField[str]("Account", -20, str)], [], flags)
    return 0

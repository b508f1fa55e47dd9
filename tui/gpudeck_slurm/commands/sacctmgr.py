"""Lists accounts, which are gpudeck's projects: `sacctmgr list account`.

Any name is a valid account, so the lists of users and of associations are empty. Snakemake reads
that as leave to use whichever account it was given.
"""

from gpudeck.client.blocking import Client
from gpudeck.errors import GpudeckError
from gpudeck.models.slurm import CLUSTER_NAME
from gpudeck_slurm.flags import Flag, Flags
from gpudeck_slurm.reports import REPORT_FLAGS, ReportField, print_report

_FLAGS = (*REPORT_FLAGS, Flag("s associations i immediate r readonly Q quiet"))


def main(argv: list[str]) -> int:
    flags = Flags("sacctmgr", __doc__, _FLAGS, argv)
    verb, entity, *_ = (word.lower() for word in [*flags.operands, "", ""])
    if verb not in ("list", "show"):
        raise GpudeckError("gpudeck has only `list` and `show`; projects are set in config.toml.")
    if entity.startswith("acc"):
        with Client() as client:
            title, names = "Account", client.choices().projects
    elif entity.startswith("clu"):
        title, names = "Cluster", [CLUSTER_NAME]
    elif entity.startswith(("user", "assoc")):
        title, names = "Account", []
    else:
        raise GpudeckError(
            f"gpudeck lists accounts, clusters, users and associations, not {entity!r}."
        )
    print_report([ReportField[str](title, max([10, *map(len, names)]), str)], names, flags)
    return 0

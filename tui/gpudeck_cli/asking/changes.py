"""The changes that edit and rerun send."""

from argparse import Namespace
from typing import Any

from gpudeck.client.blocking import Client
from gpudeck_cli.asking.flags import has_files
from gpudeck_cli.parser import UsageError


def with_surroundings(
    client: Client, args: Namespace, fields: dict[str, Any], job_id: int | None
) -> dict[str, Any]:
    """Adds the fields that take the broker's help to work out."""
    changes = dict(fields)
    if args.dry_run and job_id is None:
        raise UsageError("--dry-run is for one job; give a single id.")
    if args.no_env and "env" not in fields:
        changes["env"] = None
    elif args.no_env:
        if job_id is None:
            raise UsageError("--no-env with --env is for one job; give a single id.")
        changes["env"] = dict.fromkeys(client.job(job_id).env) | fields["env"]
    if args.no_env:
        changes |= {"rlimits": None, "nice": None}
    if has_files(args):
        from gpudeck_cli.asking.files import stage

        cmd = fields.get("cmd") or (client.job(job_id).cmd if job_id else [])
        # The job's earlier variables are masked, so only those given now can be checked.
        changes |= stage(client, args, cmd, fields.get("env", {}))
    return changes

"""Checks that a request may take, and can get, the outputs of the jobs in its `input_from`."""

import re

from gpudeck import limits
from gpudeck.models.state import State
from gpudeck.refs import parse_ref
from gpudeck.submitting.shell import command_words
from gpudeck_broker.core import transfers
from gpudeck_broker.core.cluster import Cluster
from gpudeck_broker.core.dependencies import input_ids
from gpudeck_broker.core.draft import JobDraft
from gpudeck_broker.core.model import Job

_RELATIVE_SCRIPT = re.compile(r"[\w.][\w./\-]{0,200}\.(?:py|sh)")


def check_inputs(cluster: Cluster, draft: JobDraft) -> None:
    """Add an error for each input whose files the job could not have."""
    request = draft.spec.request
    if not request.input_from:
        return
    if any(parse_ref(ref).is_array for ref in request.input_from):
        draft.refuse(
            "input_from",
            "Inputs must come from jobs, not from a whole array; give the members' ids.",
        )
        return
    ids = input_ids(request)
    if len(ids) > limits.INPUTS:
        draft.refuse("input_from", f"A job can take inputs from at most {limits.INPUTS} jobs.")
        return
    _warn_of_unsent_script(draft)
    granted_before = input_ids(draft.revises.request) if draft.revises else []
    for job_id in ids:
        parent = draft.parents.jobs.get(job_id)
        if isinstance(parent, State):
            draft.refuse("input_from", f"Job {job_id} ended so long ago that it is no longer kept.")
        elif parent:
            owner = parent.spec.owner
            is_admin = draft.caller is not None and draft.caller.role == "admin"
            if owner == draft.spec.owner or is_admin or job_id in granted_before:
                _check_outputs(cluster, draft, parent)
            else:
                text = f"Job {job_id} belongs to {owner}; only they or an admin may take its files."
                draft.refuse("input_from", text)


def _warn_of_unsent_script(draft: JobDraft) -> None:
    """Warn of a script that the user probably expects to find, as in their own folder."""
    request = draft.spec.request
    if request.cwd or request.snapshot or request.files or request.image or draft.spec.manifest:
        return
    script = next(filter(_RELATIVE_SCRIPT.fullmatch, command_words(request.cmd)), None)
    if script:
        draft.warn(
            "input_from",
            f"The job starts in a private folder that has only its inputs. Unless {script} is "
            "among them, send it with --snapshot or --file.",
        )


def _check_outputs(cluster: Cluster, draft: JobDraft, parent: Job) -> None:
    source = transfers.source_of(parent)
    worker = cluster.workers.get(source.host) if source else None
    if parent.spec.request.cwd or parent.spec.adopt_pid:
        draft.refuse(
            "input_from",
            f"Job {parent.id} has no private folder to take files from; submit it with --snapshot, "
            "--file or --no-cwd, or use --depends-on.",
        )
    elif worker and not transfers.can_transfer(worker):
        text = f"The agent on {worker.host} is too old to send the files of job {parent.id}"
        draft.refuse("input_from", f"{text}; upgrade it.")
    elif parent.state is State.COMPLETED and not parent.adjustments.resume_on:
        text = f"Job {parent.id} reported no files in its private folder"
        draft.warn("input_from", f"{text}; without any, this job will fail.")

"""Describes an edit for the event log: who made it, and each value before and after.

An event is kept long after a job's environment is erased, so it never holds the value of a variable
or the text of a file, but only their names. Everyone reads events, so it holds no snapshot's digest
either, which would open that snapshot to them.
"""

import shlex
from collections.abc import Sequence
from typing import Any

from gpudeck.models.request import MASK, JobRequest
from gpudeck_broker.core.draft import JobDraft
from gpudeck_broker.core.model import Job

_MASKED_FIELDS = ("env", "files")
# An edit of an array writes up to a thousand events, and a command may have a megabyte.
_MAX_TEXT_CHARS = 500
_MAX_ITEMS = 20


def edit_payload(job: Job, draft: JobDraft, fields: Sequence[str]) -> dict[str, Any]:
    """Return the payload of `job_edited`, for a job that still has its old spec."""
    old, new = job.spec, draft.spec
    changes: dict[str, Any] = {}
    for name in JobRequest.model_fields:
        before, after = getattr(old.request, name), getattr(new.request, name)
        if before == after or name == "hold":
            continue
        if name in _MASKED_FIELDS:
            before, after = before.copy(), after.copy()  # a shared environment is slow to look up
            keys = sorted(key for key in before | after if before.get(key) != after.get(key))
            for key in keys[:_MAX_ITEMS]:
                masked = [MASK if key in values else None for values in (before, after)]
                changes[f"{name}.{key}"] = _change(*masked)
        else:
            changes[name] = _change(_shown(old.request, name), _shown(new.request, name))
    if "hold" in fields and job.held != new.request.hold:
        changes["hold"] = _change(job.held, new.request.hold)
    if old.priority != new.priority:
        changes["priority"] = _change(old.priority, new.priority)
    by = draft.caller.name if draft.caller else None
    return {"by": by, "fields": list(fields), "changes": changes}


def _change(before: object, after: object) -> dict[str, object]:
    return {"from": before, "to": after}


def _shown(request: JobRequest, name: str) -> object:
    """Return a field's value in a form for JSON, cut to a length that suits an event."""
    if name == "cmd":
        return shlex.join(request.cmd)[:_MAX_TEXT_CHARS]
    if name == "snapshot":
        return request.snapshot and MASK
    value = request.model_dump(mode="json", include={name})[name]
    if isinstance(value, str):
        return value[:_MAX_TEXT_CHARS]
    return value[:_MAX_ITEMS] if isinstance(value, list) else value

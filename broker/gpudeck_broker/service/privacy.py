"""Decides what a caller sees of other people's jobs when `private_jobs` is on.

Everyone still sees the queue: whose jobs hold which cards, under which name, and for how long. What
a job runs and what it prints are for its owner and for admins. Anything that may quote either is
private too: folders, sweep values, metrics, warnings, and the sentence on why a job ended.

The lists below name what is public, so a new field, event or route is private until it is added:

- `api.guards` refuses a route that reads one job or array, unless the route says `shows_queue`.
- A route that says so, or that shows many jobs, passes each view through the methods here.

The digest of a job's snapshot is hidden whatever the setting, since whoever knows it can submit a
job that gets those files.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any

from gpudeck.errors import Refused
from gpudeck.models import job as models
from gpudeck.models.access import Caller
from gpudeck.models.base import Message
from gpudeck.models.history import Bar
from gpudeck.models.staging import HIDDEN_DIGEST
from gpudeck_broker.core.model import Job

HIDDEN = "(private)"
"""Stands in for a command."""

_View = dict[str, Any]

_PUBLIC_FIELDS = frozenset(
    """
    id job_id number rank state owner name project priority priority_delta preemptible requeue
    hold held held_by stopping not_before depends_on depends_on_any_exit
    after_end after_failure after_each input_from
    array_id array_index array_size count max_parallel max_failures
    nodes gpus gpu_count whole_gpus vram_gb exclusive cpus ram_gb host_pin requires max_wall_s
    gpu_vendor gpu_model
    worker gpu_indices tasks pid simulated attempt timeout_retries resume_on resumed_from
    submitted_at assigned_at started_at finished_at start end forecast
    tty interactive exit_code termination_reason peak_vram_gb peak_ram_gb log_bytes
    wait_reason idle_s stuck_s progress unreachable eta_p10_s eta_p50_s eta_p90_s
    eta_remaining_p50_s eta_remaining_p90_s eta_start_p50_s eta_finish_p50_s
    """.split()  # noqa: SIM905
)
_PUBLIC_EVENT_KEYS = frozenset(
    """
    by by_job owner priority fields rerun_of for_job booking count last_job_id array_id states
    worker gpu_indices attempt rank pid signal state exit_code reason kind
    """.split()  # noqa: SIM905
)


@dataclass(frozen=True, slots=True)
class Privacy:
    """Hides other people's private fields from one caller. Methods return a new view if needed."""

    caller: Caller
    hides_any: bool
    """Whether other people's commands and logs are hidden from the caller."""

    @classmethod
    def of(cls, caller: Caller, *, private_jobs: bool) -> "Privacy":
        """Return what applies to a caller under the broker's setting."""
        return cls(caller, private_jobs and caller.role != "admin")

    def hides(self, owner: str) -> bool:
        """Tell whether the commands and logs of an owner's jobs are hidden from the caller."""
        return self.hides_any and not self.caller.may_change(owner)

    def check(self, job_id: int, owner: str) -> None:
        """Refuse a caller who may not read a job's log or other output."""
        if self.hides(owner):
            raise Refused(f"Job {job_id} is private: only {owner} and admins can read this.", 403)

    def job(self, view: _View) -> _View:
        """Return a job's full view, or its row in the live stream."""
        if self.hides(view["owner"]):
            return _public_part(view, models.Job) | {"cmd": [HIDDEN], "private": True}
        if view.get("snapshot") and not self.caller.may_change(view["owner"]):
            return view | {"snapshot": HIDDEN_DIGEST}
        return view

    def outlook(self, view: _View, owner: str) -> _View:
        """Return a job's estimates, whose basis names the job's program."""
        return _public_part(view, models.Outlook) if self.hides(owner) else view

    def attempt(self, view: _View, owner: str) -> _View:
        """Return one run of a job."""
        return _public_part(view, models.Attempt) if self.hides(owner) else view

    def bar(self, view: _View, job: Job) -> _View:
        """Return a job's bar on the timeline, whose label is its name or else its command."""
        if not self.hides(view["owner"]):
            return view
        label = view["label"] if job.spec.request.name else HIDDEN
        return _public_part(view, Bar) | {"label": label, "kind": HIDDEN}

    def event(self, view: _View, owners: Mapping[int, str]) -> _View:
        """Return an event. `owners` has the owner of each job that is still kept, by its id."""
        job_id = view["job_id"]
        if job_id is None or not self.hides(owners.get(job_id, HIDDEN)):
            return view
        payload = view["payload"]
        public = {key: value for key, value in payload.items() if key in _PUBLIC_EVENT_KEYS}
        if "changes" in payload:
            changes = payload["changes"].items()
            public["changes"] = {name: change for name, change in changes if name in _PUBLIC_FIELDS}
        return view | {"payload": public}


def _public_part(view: _View, model: type[Message]) -> _View:
    """Return a view in which each field that is not public has the model's default."""
    defaults = _defaults(model)
    return {
        name: value if name in _PUBLIC_FIELDS else defaults.get(name)
        for name, value in view.items()
    }


@cache
def _defaults(model: type[Message]) -> _View:
    return {
        name: field.get_default(call_default_factory=True)
        for name, field in model.model_fields.items()
        if not field.is_required()
    }

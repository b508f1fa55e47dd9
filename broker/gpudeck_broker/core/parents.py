"""What is known of the jobs and arrays that a new request depends on."""

from dataclasses import dataclass, field

from gpudeck import limits
from gpudeck.refs import parse_ref
from gpudeck.wire.request import JobRequest
from gpudeck.wire.state import State
from gpudeck_broker.core.ending import Fate, ended_as, parent_failed
from gpudeck_broker.core.model import Array, Job


@dataclass
class Parents:
    """Live parents are held as objects, so that their state is still true when it is next read."""

    jobs: dict[int, Job | State | None] = field(default_factory=dict)
    arrays: dict[int, Array | None] = field(default_factory=dict)

    def unknown(self) -> list[str]:
        jobs = [str(job_id) for job_id, found in sorted(self.jobs.items()) if found is None]
        return jobs + [f"A{n}" for n, found in sorted(self.arrays.items()) if found is None]


def too_many(request: JobRequest) -> bool:
    refs = map(parse_ref, request.depends_on)
    return sum(ref.last - ref.first + 1 for ref in refs) > limits.DEPENDENCIES


def doom(request: JobRequest, parents: Parents) -> Fate | None:
    """The fate of a job with a parent that has already ended badly."""
    if request.depends_on_any_exit:
        return None
    for job_id, found in parents.jobs.items():
        state = found.state if isinstance(found, Job) else found
        if state and _is_bad(state):
            cause_id = found.cause_id if isinstance(found, Job) else None
            return parent_failed(cause_id or job_id, ended_as(job_id, state))
    for array in filter(None, parents.arrays.values()):
        if bad := sum(count for state, count in array.states.items() if _is_bad(state)):
            return parent_failed(array.id, f"A{array.id}, of which {bad} did not complete")
    return None


def _is_bad(state: State) -> bool:
    return state.is_final and state is not State.COMPLETED

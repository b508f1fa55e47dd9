"""A submit, edit or rerun that is being checked, with the problems found so far."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from gpudeck.models.access import Caller
from gpudeck.models.agent import ProbeResult
from gpudeck.models.base import Offer, Problem
from gpudeck_broker.core.dependencies import Parents
from gpudeck_broker.core.model import Job, Shape, Spec
from gpudeck_broker.core.shape import request_shape


@dataclass
class Draft:
    """A request that is being checked.

    The checks add to `problems` instead of raising, so that the user hears of every fault at once.
    """

    problems: list[Problem] = field(default_factory=list, kw_only=True)

    @property
    def ok(self) -> bool:
        """Whether the draft has no errors. Warnings do not stand in its way."""
        return not self.messages("error")

    def messages(self, severity: str) -> list[str]:
        """Return the text of each problem with a severity: "error" or "warning"."""
        return [problem.message for problem in self.problems if problem.severity == severity]

    def refuse(self, field: str | None, message: str, offers: Sequence[Offer] = ()) -> None:
        """Add an error about a field, or about the whole request. `offers` are possible fixes."""
        self.problems.append(Problem(field=field, message=message, offers=list(offers)))

    def warn(self, field: str | None, message: str, offers: Sequence[Offer] = ()) -> None:
        """Add a warning about a field, or about the whole request."""
        problem = Problem(field=field, message=message, severity="warning", offers=list(offers))
        self.problems.append(problem)


@dataclass
class JobDraft(Draft):
    """A request that has not been accepted yet, with all of the preflight's findings.

    If none of its problems is an error, `submission` turns the draft into jobs.
    """

    spec: Spec
    """The spec to store, which has no id yet. The checks complete it."""
    indices: Sequence[int | None]
    """The array index of each job to make; [None] for a single job."""
    is_array: bool
    sources: dict[str, str] = field(default_factory=dict)
    """By field, where its value came from, such as "request" or "project vision"."""
    parents: Parents = field(default_factory=Parents)
    answers: dict[str, ProbeResult] = field(default_factory=dict)
    """By host, its agent's answer to the probe. A host that is not here was not checked."""
    missing: dict[str, str] = field(default_factory=dict)
    """By host, the folder, program or environment that it lacks, as a clause."""
    connections: dict[str, ProbeResult] = field(default_factory=dict)
    """For a multi-node job, by host, how that host's calls to the job's other hosts went."""
    edit_of: Job | None = None
    """For an edit, the first of the jobs that it changes."""
    revises: Spec | None = None
    """For an edit or a rerun, the spec that the changes were applied to."""
    edits_running: bool = False
    """Whether the jobs to edit had a host when the draft was made."""
    caller: Caller | None = None
    """Who makes the request, which need not be the job's owner."""
    rerun_of: int | None = None
    """For a rerun, the id of the first of the old jobs."""
    resumes: Sequence[Job] = ()
    """For `rerun --resume`, the ended job whose folders each new job takes over."""
    _job_warnings: list[str] = field(default_factory=list)

    def shape(self) -> Shape:
        """Return the shape by which to find the hosts that could ever run the request.

        It ignores which files each host has, and includes Slurm if the job may spill there later.
        """
        request = self.spec.request
        return request_shape(request, spilled=request.spill_after_s is not None)

    def job_warning(self) -> str | None:
        """Return the warnings that stay on the job once it is queued, as one text."""
        return " ".join(self._job_warnings) or None

    def warn(
        self,
        field: str | None,
        message: str,
        offers: Sequence[Offer] = (),
        *,
        keep_on_job: bool = False,
    ) -> None:
        """Add a warning, which is shown only at the submit unless `keep_on_job` is set."""
        super().warn(field, message, offers)
        if keep_on_job:
            self._job_warnings.append(message)

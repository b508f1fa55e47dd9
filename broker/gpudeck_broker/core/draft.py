"""A request on its way through the preflight."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from gpudeck.models.agent import ProbeResult
from gpudeck.models.base import Offer, Problem
from gpudeck_broker.core.dependencies import Parents
from gpudeck_broker.core.model import Job, Shape, Spec
from gpudeck_broker.core.shape import request_shape


@dataclass
class Draft:
    spec: Spec
    indices: Sequence[int | None]
    """The array index of each job to make."""
    is_array: bool
    sources: dict[str, str] = field(default_factory=dict)
    problems: list[Problem] = field(default_factory=list)
    parents: Parents = field(default_factory=Parents)
    answers: dict[str, ProbeResult] = field(default_factory=dict)
    """By host. A host that is not here was not checked."""
    missing: dict[str, str] = field(default_factory=dict)
    """By host, what it lacks."""
    edit_of: Job | None = None
    revises: Spec | None = None
    """For an edit or a rerun, the spec that the changes were laid over."""
    edits_running: bool = False
    """The jobs to edit had a host when the draft was made."""
    rerun_of: int | None = None
    resumes: Sequence[Job] = ()
    """For `rerun --resume`, the ended job whose folders each new job takes over."""
    _lasting: list[str] = field(default_factory=list)

    @property
    def ok(self) -> bool:
        return not self.messages("error")

    def shape(self) -> Shape:
        """Whatever the files on each host, and with Slurm open to it if that may come."""
        request = self.spec.request
        return replace(request_shape(request), spilled=request.spill_after_s is not None)

    def messages(self, severity: str) -> list[str]:
        return [problem.message for problem in self.problems if problem.severity == severity]

    def lasting_warnings(self) -> list[str]:
        """Those worth keeping on the job."""
        return self._lasting

    def refuse(self, field: str | None, message: str, offers: Sequence[Offer] = ()) -> None:
        self.problems.append(Problem(field=field, message=message, offers=list(offers)))

    def warn(
        self, field: str | None, message: str, offers: Sequence[Offer] = (), *, lasts: bool = False
    ) -> None:
        problem = Problem(field=field, message=message, severity="warning", offers=list(offers))
        self.problems.append(problem)
        if lasts:
            self._lasting.append(message)

"""The rules that an admin sets for users: limits, project members, and decisions that stay.

`[limits]` and a project's `members` bind user tokens, and never an admin. A value that a user asks
for beyond a limit is refused, with the rule's name. A value that comes from a project or a profile
is lowered to the limit instead, since the user did not choose it.

When an admin holds another person's job, or sets its priority or time limit, the job remembers who
did. From then on only an admin can change that. The owner can still cancel the job, but cannot
rerun one that is held, or that ended while it was.
"""

import re
from collections.abc import Collection, Iterable

from pydantic import Field, field_validator

from gpudeck.models.access import Caller
from gpudeck.models.base import Offer, StrictModel
from gpudeck.models.fields import Seconds, TimeLimit
from gpudeck.units import format_duration
from gpudeck_broker.core.draft import JobDraft
from gpudeck_broker.core.model import Job, Spec, Token
from gpudeck_broker.core.presets import FROM_FOLDER, Presets

_KEPT_FIELDS = {"priority_delta": "priority", "max_wall_s": "time limit"}
"""The request fields for which an admin's value stays, with their names in messages."""
_FIELDS_THAT_CHOOSE_PRESETS = frozenset({"project", "profile", "cwd"})
_MEMBERS_NAMED = 10
_GRACE_WITH_A_TIME_LIMIT_S = 600


class Limits(StrictModel):
    """The `[limits]` table: what a user's token may ask for."""

    max_priority: int | None = Field(None, ge=0, le=1000)
    """The most that a user may add to the priority of a job's project."""
    max_wall_s: TimeLimit | None = None
    """The longest time limit, and the limit of a job that gives none."""
    max_booking_s: TimeLimit | None = None
    max_booking_ahead_s: Seconds | None = None
    """How far ahead a booking may start."""
    max_booked_gpu_hours: float | None = Field(None, ge=0)
    """The most that is still to come of one person's bookings. 0 leaves booking to admins."""
    max_grace_s: TimeLimit | None = None
    """The longest grace time; see `longest_grace_s`."""
    notify_targets: list[str] = []
    """Patterns like "ntfys://ntfy.lab", one of which a user's own target must match."""

    @field_validator("notify_targets")
    @classmethod
    def _check_patterns(cls, patterns: list[str]) -> list[str]:
        if not all(re.fullmatch(r"[^/\s]+://[^/@\s]+/?", pattern) for pattern in patterns):
            raise ValueError('give only a scheme and a host in each entry, like "ntfys://ntfy.lab"')
        return patterns

    @property
    def longest_grace_s(self) -> float | None:
        """The limit on the grace time, without which a job could outlast its time limit at will."""
        return self.max_grace_s or (_GRACE_WITH_A_TIME_LIMIT_S if self.max_wall_s else None)


def advice_on_limits(tokens: Iterable[Token], limits: Limits) -> list[str]:
    """Point out, for `doctor`, a broker that several users share and that limits none of them."""
    users = sum(token.role == "user" for token in tokens)
    if users < 2 or limits.max_priority is not None or limits.max_wall_s is not None:
        return []
    return [
        f"{users} users share this broker, and each can set any priority and run jobs without a "
        "time limit; set max_priority and max_wall_s under [limits] in the broker's config."
    ]


def overruling_admin(caller: Caller, owner: str) -> str | None:
    """Return the caller's name if the caller is an admin who acts on another person's job."""
    return caller.name if caller.role == "admin" and caller.name != owner else None


def why_only_an_admin_may(
    caller: Caller, action: str, job: Job, fields: Collection[str] = ()
) -> str | None:
    """Return why only an admin may take an action on a job, or None if the caller may.

    For an edit, `fields` are the names of the fields that it sets.
    """
    if caller.role == "admin" or job.state.is_final:
        return None
    if action == "preempt" and job.live and not job.spec.request.preemptible:
        return f"Job {job.id} was not submitted as preemptible; cancel it instead."
    if job.held and job.held_by and (action == "release" or "hold" in fields):
        return f"Job {job.id} is held by the admin {job.held_by}; only an admin can release it."
    for name, admin in (job.spec.set_by_admin or {}).items():
        if name in fields:
            what = _KEPT_FIELDS[name]
            return f"The admin {admin} set the {what} of job {job.id}; only an admin can change it."
    return None


def why_only_an_admin_may_rerun(caller: Caller, job: Job) -> str | None:
    """Return why a rerun would get round an admin's hold, or None if it would not."""
    if caller.role == "admin" or not job.held_by:
        return None
    held = "ended while held" if job.state.is_final else "is held"
    return f"Job {job.id} {held} by the admin {job.held_by}; only an admin can rerun it."


def apply_rules(
    draft: JobDraft, caller: Caller, limits: Limits, presets: Presets, fields: Collection[str] = ()
) -> None:
    """Bring a draft within the rules, or add an error that names the broken rule.

    `fields` are those that an edit or a rerun sets. An edit is judged only by what it changes, so
    a job that is older than a rule can still be renamed.
    """
    spec = draft.spec
    before = draft.revises if draft.edit_of else None
    if before:
        _keep_what_an_admin_set(draft, before, caller, fields)
    if caller.role == "admin":
        if draft.revises and overruling_admin(caller, spec.owner):
            _keep_earlier_limits(draft, draft.revises, limits, fields)
        return
    _limit_priority(draft, limits, before)
    _limit_run_time(draft, limits, before, fields)
    _limit_grace(draft, limits, before)
    if before is None or before.request.project != spec.request.project:
        error = why_not_a_member(caller, presets, spec.request.project)
        if error and draft.sources.get("project") == FROM_FOLDER:
            draft.refuse(
                "project",
                f"{error} The project was chosen because of the job's folder; name another "
                "project.",
            )
        elif error:
            offer = Offer(label="Leave the project out", changes={"project": None})
            draft.refuse("project", error, [offer])


def why_not_a_member(caller: Caller, presets: Presets, project_name: str | None) -> str | None:
    """Return why the caller may not put a job in a project, or None if they may."""
    project = presets.find_project(project_name)
    if caller.role == "admin" or project is None or project.members is None:
        return None
    if caller.name in project.members:
        return None
    members = ", ".join(project.members[:_MEMBERS_NAMED]) or "none"
    if len(project.members) > _MEMBERS_NAMED:
        members += ", ..."
    return (
        f"The project {project_name} is only for its members ({members}), and {caller.name} is not "
        f"one; an admin can add them to members in [projects.{project_name}]."
    )


def _keep_what_an_admin_set(
    draft: JobDraft, before: Spec, caller: Caller, fields: Collection[str]
) -> None:
    """Record which fields of an edited spec an admin has set, and keep an admin's priority.

    A priority is also changed by a move to another project or profile.
    """
    spec = draft.spec
    kept = {name: by for name, by in (before.set_by_admin or {}).items() if name not in fields}
    if "priority_delta" in kept and spec.priority != before.priority:
        moves = sorted(_FIELDS_THAT_CHOOSE_PRESETS.intersection(fields))
        if not moves:  # the config has changed since
            spec.priority = before.priority
        elif caller.role != "admin":
            draft.refuse(
                moves[0],
                f"The admin {kept['priority_delta']} set the job's priority to {before.priority}, "
                f"and this would make it {spec.priority}; only an admin can change it.",
            )
    if "max_wall_s" in kept:
        _set_field(draft, "max_wall_s", before.request.max_wall_s, f"admin {kept['max_wall_s']}")
    admin = overruling_admin(caller, spec.owner)
    if admin:
        kept |= {name: admin for name in _KEPT_FIELDS if name in fields}
    spec.set_by_admin = kept or None


def _keep_earlier_limits(
    draft: JobDraft, earlier: Spec, limits: Limits, fields: Collection[str]
) -> None:
    """Keep the earlier job's limits, except any that an admin's edit or rerun names."""
    chosen = draft.spec.given.union(fields, draft.spec.set_by_admin or ())
    if "priority_delta" not in chosen and earlier.request.priority_delta == limits.max_priority:
        _limit_priority(draft, limits, earlier)
    if "max_wall_s" not in chosen and earlier.request.max_wall_s:
        _limit_run_time(draft, limits, earlier, fields)
    if "checkpoint_grace_s" not in chosen:
        _limit_grace(draft, limits, earlier)


def _limit_priority(draft: JobDraft, limits: Limits, before: Spec | None) -> None:
    spec, most = draft.spec, limits.max_priority
    asked = spec.request.priority_delta
    if most is None or asked <= most or (before and before.request.priority_delta == asked):
        return
    if "priority_delta" in spec.given:
        offer = Offer(label=f"Use priority {most}", changes={"priority_delta": most})
        draft.refuse(
            "priority_delta",
            f"A priority of {asked} is above the {most} allowed for users (max_priority in "
            "[limits]); lower it, or ask an admin.",
            [offer],
        )
    else:
        spec.priority -= asked - most
        _set_field(draft, "priority_delta", most, "[limits] max_priority")


def _limit_run_time(
    draft: JobDraft, limits: Limits, before: Spec | None, fields: Collection[str]
) -> None:
    spec, most_s = draft.spec, limits.max_wall_s
    asked_s = spec.request.max_wall_s
    if most_s is None or (asked_s and asked_s <= most_s):
        return
    if before and before.request.max_wall_s == asked_s and "max_wall_s" not in fields:
        return
    if asked_s and "max_wall_s" in spec.given:
        _refuse_long_time(draft, "max_wall_s", "time limit", "max_wall_s", most_s)
    else:
        _set_field(draft, "max_wall_s", most_s, "[limits] max_wall_s")


def _limit_grace(draft: JobDraft, limits: Limits, before: Spec | None) -> None:
    most_s, asked_s = limits.longest_grace_s, draft.spec.request.checkpoint_grace_s
    is_unchanged = before and before.request.checkpoint_grace_s == asked_s
    if most_s is None or asked_s <= most_s or is_unchanged:
        return
    if "checkpoint_grace_s" in draft.spec.given:
        _refuse_long_time(draft, "checkpoint_grace_s", "grace time", "max_grace_s", most_s)
    else:
        _set_field(draft, "checkpoint_grace_s", most_s, "[limits] max_grace_s")


def _refuse_long_time(draft: JobDraft, field: str, noun: str, key: str, most_s: float) -> None:
    """Refuse a request's `field` for being above `key` in [limits], and offer the most allowed."""
    asked, most = format_duration(getattr(draft.spec.request, field)), format_duration(most_s)
    draft.refuse(
        field,
        f"A {noun} of {asked} is above the {most} allowed for users ({key} in [limits]); "
        "shorten it, or ask an admin.",
        [Offer(label=f"Set the {noun} to {most}", changes={field: most_s})],
    )


def _set_field(draft: JobDraft, name: str, value: object, source: str) -> None:
    draft.spec.request = draft.spec.request.model_copy(update={name: value})
    draft.sources[name] = source

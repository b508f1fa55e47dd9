"""Checks the jobs and arrays that a request waits for."""

from math import inf

from gpudeck import limits
from gpudeck.models.base import Offer
from gpudeck.models.request import PARENT_FIELDS
from gpudeck_broker.core import dependencies
from gpudeck_broker.core.dependencies import Dependency
from gpudeck_broker.core.draft import JobDraft

_UNKNOWN_PARENTS_NAMED = 10


def limit_parents(draft: JobDraft) -> None:
    """Refuse too many parents, and drop them so that no later step expands a huge range."""
    request = draft.spec.request
    if dependencies.has_too_many_parents(request):
        field = max(dependencies.dependencies_of(request), key=lambda each: len(each.ids)).field
        draft.refuse(field, f"A job can depend on at most {limits.DEPENDENCIES:,} jobs.")
        draft.spec.request = request.model_copy(update={name: [] for name in PARENT_FIELDS})


def check_parents(draft: JobDraft) -> None:
    """Refuse parents that do not exist or could form a cycle, and report one that has failed.

    A failed parent is only a warning for a new job, which is queued and then cancelled.
    """
    if not dependencies.has_parents(draft.spec.request):
        return
    named = dependencies.dependencies_of(draft.spec.request)
    unknown = draft.parents.unknown()
    if unknown:
        names = ", ".join(unknown[:_UNKNOWN_PARENTS_NAMED])
        field = _field_naming(named, int(unknown[0].removeprefix("A")))
        draft.refuse(field, f"The job depends on {names}, but there is no such job.")
        return
    newest = max(named, key=lambda each: each.ref.last)
    own_id = (draft.edit_of.array_id or draft.edit_of.id) if draft.edit_of else inf
    if newest.ref.last >= own_id:
        draft.refuse(newest.field, "A job can depend only on jobs submitted before it.")
        return
    draft.spec.request = dependencies.with_live_reruns(draft.spec.request, draft.parents, own_id)
    limit_parents(draft)
    _check_contradictions(draft, named)
    _check_members(draft)
    _report_failed_parent(draft, named)


def _field_naming(named: list[Dependency], parent_id: int | None) -> str:
    return next((each for each in named if (parent_id or 0) in each.ids), named[0]).field


def _check_contradictions(draft: JobDraft, named: list[Dependency]) -> None:
    """Refuse a parent that would have to both complete and fail."""
    must_complete = {each.ref for each in named if each.condition == "completed"}
    for each in named:
        if each.condition == "failed" and each.ref in must_complete:
            text = f"The job needs {each.ref} both to complete and to fail; remove one of the two."
            draft.refuse(each.field, text)
            return


def _check_members(draft: JobDraft) -> None:
    """Check that each member has its counterpart in the arrays of `after_each`."""
    for array_id, members in draft.parents.members.items():
        unmatched = [index for index in draft.indices if index not in members]
        if unmatched == [None]:
            text = f"Only an array can wait for A{array_id} member by member"
            draft.refuse("after_each", f"{text}; give a count or a sweep, or use --depends-on.")
        elif unmatched and draft.rerun_of:
            # The reruns of one array's members may be spread over several new arrays.
            text = (
                f"A{array_id} has no member {unmatched[0]}, so this array's member with that index "
                "will not wait."
            )
            draft.warn("after_each", text)
        elif unmatched:
            text = f"A{array_id} has no member {unmatched[0]} for this array's member to wait for"
            draft.refuse("after_each", f"{text}; make the arrays the same size.")


def _report_failed_parent(draft: JobDraft, named: list[Dependency]) -> None:
    request = draft.spec.request
    failure = dependencies.failure_from_parents(request, draft.parents)
    result = "The job will be cancelled at once."
    if not failure and draft.parents.members:
        failures = (dependencies.failure_from_members(draft.parents, n) for n in draft.indices)
        failure = next(filter(None, failures), None)
        result = "Each member with such a dependency will be cancelled at once."
    if not failure:
        return
    field = _field_naming(named, failure.cause_id)
    offers = [
        Offer(label="Remove the job's dependencies", changes={each.field: None for each in named})
    ]
    if not (draft.rerun_of or draft.edit_of):
        draft.warn(field, f"{failure.detail} {result}", offers)
    elif field == "after_failure":
        draft.refuse(field, f"{failure.detail} Remove the dependency.", offers)
    else:
        fix = f"Rerun job {failure.cause_id} with --chain, or remove the dependency."
        draft.refuse(field, f"{failure.detail} {fix}", offers)

"""What an edit or a rerun takes over from the spec that it starts from."""

from gpudeck_broker.core.draft import Draft
from gpudeck_broker.core.model import Spec

_SHORT_COMMIT = 7


def carry_over(draft: Draft, earlier: Spec) -> None:
    """Keep the meaning of what the user left alone, and read what they changed by today's rules."""
    old, new = earlier.request, draft.spec.request
    draft.spec.plain_placeholders = earlier.plain_placeholders and new.cmd == old.cmd
    if new.literal_env and new.literal_env == old.literal_env:
        # A variable that has a new value was written for this job, so it is a template now.
        inherited = [name for name in new.literal_env if new.env.get(name) == old.env.get(name)]
        draft.spec.request = new.model_copy(update={"literal_env": inherited})
    if draft.rerun_of and new.snapshot and new.snapshot == old.snapshot:
        draft.warn("snapshot", _old_code_warning(draft.rerun_of, earlier))
    if old.snapshot_root and new.snapshot_root and old.snapshot_root != new.snapshot_root:
        draft.warn(
            None,
            f"The new snapshot is of {new.snapshot_root}, but the first was of "
            f"{old.snapshot_root}; variables with paths there will not mean the copy.",
        )


def _old_code_warning(job_id: int, earlier: Spec) -> str:
    request, origin = earlier.request, ""
    if request.git_commit:
        changes = " with uncommitted changes" if request.git_dirty else ""
        origin = f" (commit {request.git_commit[:_SHORT_COMMIT]}{changes})"
    return f"This rerun runs the old code: the files as they were sent with job {job_id}{origin}."

"""Makes and checks the token that a job gets when its request says `job_token`.

A job's token is never stored. It names an attempt, and is signed with an HMAC over three secrets,
so the broker can work it out again after a restart:

- the broker's admin token, so that the database or a backup alone does not yield it;
- a random seed in the job's spec, so that its holder cannot test guesses at the admin token;
- the digest of the owner's token, so that it stops working when that is revoked or replaced.

It is accepted only while its attempt is the job's live one, and always with the role "user".
"""

import hmac
import re
import secrets
from collections.abc import Iterable

from gpudeck.models.access import Caller
from gpudeck.models.agent import Assignment
from gpudeck_broker.core.accounts import person_token
from gpudeck_broker.core.cluster import Cluster
from gpudeck_broker.core.draft import JobDraft
from gpudeck_broker.core.model import Attempt

PREFIX = "gdjob_"
_TOKEN = re.compile(rf"{PREFIX}(?P<key>[0-9]+\.[0-9]+\.[0-9a-f]+)_[0-9a-f]{{64}}")


class JobTokens:
    """Derives the tokens of live attempts, to hand them to agents and to recognise them."""

    def __init__(self, admin_secret: str) -> None:
        self._key = admin_secret.encode()

    def add_to_orders(self, cluster: Cluster, assignments: Iterable[Assignment]) -> None:
        """Add a job's token to its start order, for each job that asked for a token."""
        for assignment in assignments:
            attempt = cluster.attempts[assignment.key]
            if attempt.job.spec.token_seed:
                assignment.env = assignment.env | {"GPUDECK_TOKEN": self._derive(cluster, attempt)}
                assignment.job_token = True

    def authenticate(self, cluster: Cluster, secret: str) -> Caller | None:
        """Return the caller that a job's token stands for, or None for a wrong or expired token."""
        match = _TOKEN.fullmatch(secret)
        attempt = cluster.attempts.get(match["key"]) if match else None
        if attempt is None or not attempt.is_live:
            return None
        spec = attempt.job.spec
        is_revoked = spec.owner_has_token and not person_token(cluster, spec.owner)
        if is_revoked or not spec.token_seed:
            return None
        if not hmac.compare_digest(secret, self._derive(cluster, attempt)):
            return None
        return Caller(
            name=spec.owner,
            role="user",
            job_id=attempt.job.id,
            revocable=spec.owner_has_token,
        )

    def _derive(self, cluster: Cluster, attempt: Attempt) -> str:
        spec = attempt.job.spec
        owner_token = person_token(cluster, spec.owner) if spec.owner_has_token else None
        message = f"{attempt.key} {spec.token_seed} {owner_token.digest if owner_token else ''}"
        return f"{PREFIX}{attempt.key}_{hmac.digest(self._key, message.encode(), 'sha256').hex()}"


def prepare_spec(cluster: Cluster, draft: JobDraft, caller: Caller) -> None:
    """Give a draft what its tokens are derived from, and keep the caller's own job token out.

    A running job keeps its seed through an edit, and so its token.
    """
    spec = draft.spec
    if caller.job_id is not None:
        _keep_out_job_tokens(draft)
    if spec.request.job_token and not draft.edits_running:
        spec.token_seed = secrets.token_hex(16)
        spec.owner_has_token = bool(
            (caller.revocable and caller.name == spec.owner)
            or (draft.revises and draft.revises.owner_has_token)
            or person_token(cluster, spec.owner)
        )


def _keep_out_job_tokens(draft: JobDraft) -> None:
    """Drop the variables that hold a job's token, and refuse a request that has one elsewhere.

    A job that submits others tends to pass on its whole environment.
    """
    request = draft.spec.request
    env = {name: value for name, value in request.env.items() if not _TOKEN.search(value)}
    draft.spec.request = request.model_copy(update={"env": env})
    if _TOKEN.search(draft.spec.request.model_dump_json()):
        draft.refuse(
            None,
            "The request contains this job's token, which would be stored and shown; leave it "
            "out, and give the new job its own with --job-token.",
        )

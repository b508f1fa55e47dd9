"""Makes a submit safe to retry: a repeat with the same Idempotency-Key creates nothing new.

The key's record is committed in the same transaction as the jobs, so after a crash either both
exist or neither does.
"""

from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from gpudeck.errors import Refused
from gpudeck_broker.core.cluster import Changes, Cluster
from gpudeck_broker.core.compaction import shared
from gpudeck_broker.core.model import IdempotencyRecord
from gpudeck_broker.service.views import View, with_job_defaults, without_job_defaults

IDEMPOTENCY_TTL_S = 86400
_MAX_CACHED_RESPONSES = 2000


@dataclass(frozen=True, slots=True)
class IdempotencyKey:
    """A user's Idempotency-Key header, with a hash of the request that carried it."""

    owner: str
    key: str
    fingerprint: str

    def find_record(self, cluster: Cluster) -> IdempotencyRecord | None:
        """Return the record of this key's earlier use. Refuse its reuse for another request."""
        record = cluster.idempotency_records.get((self.owner, self.key))
        if record is None or record.at < cluster.now - IDEMPOTENCY_TTL_S:
            return None
        if record.fingerprint != self.fingerprint:
            raise Refused(
                f"This Idempotency-Key made job {record.first_job_id} from a different request; "
                "use a new key for each request."
            )
        return record

    def add_record(self, cluster: Cluster, job_id: int, warnings: Sequence[str]) -> None:
        """Record what this key created. Call this inside the write that adds the jobs."""
        record = IdempotencyRecord(
            self.owner, self.key, self.fingerprint, job_id, cluster.now, tuple(warnings)
        )
        cluster.idempotency_records[self.owner, self.key] = record
        cluster.changes.idempotency_records.append(record)


class ResponseCache:
    """The responses to the latest submits, so that a repeated submit gets the very same one."""

    def __init__(self) -> None:
        self._by_job_id: OrderedDict[int, tuple[tuple[str, ...], tuple[Any, ...]]] = OrderedDict()
        """The names and values of each response, less its defaults, to save memory."""

    def first_response(self, job_id: int, response: View) -> View:
        """Return the job's cached response, caching the given one if there is none."""
        if job_id in self._by_job_id:
            return with_job_defaults(dict(zip(*self._by_job_id[job_id], strict=True)))
        if len(self._by_job_id) >= _MAX_CACHED_RESPONSES:
            self._by_job_id.popitem(last=False)
        fields = without_job_defaults(response)
        self._by_job_id[job_id] = shared(tuple(fields)), tuple(fields.values())
        return response

    def on_commit(self, cluster: Cluster, changes: Changes) -> None:
        """Do nothing: a cached response never changes."""

    def reset(self) -> None:
        """Forget the responses, which refer to base environments that erasure no longer reaches."""
        self._by_job_id.clear()

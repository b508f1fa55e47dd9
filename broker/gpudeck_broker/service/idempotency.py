"""A submit that is repeated with its Idempotency-Key makes nothing new."""

from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass

from gpudeck.errors import Refused
from gpudeck_broker.core.cluster import Cluster
from gpudeck_broker.core.model import Receipt
from gpudeck_broker.service.views import View

RECEIPTS_KEPT_S = 86400
_ANSWERS_KEPT = 2000


class FirstAnswers(OrderedDict[int, View]):
    """By job id, the latest answers to submits, so that a repeat gets the very same."""

    def first(self, job_id: int, answer: View) -> View:
        if len(self) >= _ANSWERS_KEPT:
            self.popitem(last=False)
        return self.setdefault(job_id, answer)


@dataclass(frozen=True, slots=True)
class IdempotencyKey:
    owner: str
    key: str
    fingerprint: str

    def redeemed(self, cluster: Cluster) -> Receipt | None:
        receipt = cluster.receipts.get((self.owner, self.key))
        if receipt is None or receipt.at < cluster.now - RECEIPTS_KEPT_S:
            return None
        if receipt.fingerprint != self.fingerprint:
            raise Refused(
                f"This Idempotency-Key made job {receipt.first_job_id} from a different request; "
                "use a new key for each request."
            )
        return receipt

    def redeem(self, cluster: Cluster, job_id: int, warnings: Sequence[str]) -> None:
        receipt = Receipt(
            self.owner, self.key, self.fingerprint, job_id, cluster.now, tuple(warnings)
        )
        cluster.receipts[self.owner, self.key] = receipt
        cluster.changes.receipts.append(receipt)

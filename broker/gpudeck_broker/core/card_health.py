"""Announces cards' faults, words them, and lets an admin dismiss them.

Agents find the faults and report them with each reading, and `fit` gives a faulty card no job.
"""

from gpudeck.models.worker import CardFault, CardReading, HostReading
from gpudeck_broker.core.cluster import Cluster
from gpudeck_broker.core.model import Worker

_REMEDY_FOR_LOST_CARD = "Check dmesg on the host; it may need a reboot."


def fault_of(card: CardReading) -> CardFault | None:
    """Return why a card takes no jobs: a reported fault, or no answer."""
    if card.fault or card.lost is None:
        return card.fault
    return CardFault(reason=card.lost.rstrip("."), remedy=_REMEDY_FOR_LOST_CARD)


def announce_changes(
    cluster: Cluster, host: str, before: HostReading | None, after: HostReading
) -> None:
    """Log an event for each card that has become faulty, or has recovered, between two readings."""
    was_faulty = {card.uuid for card in before.cards if card.is_faulty} if before else set()
    announced = set()
    for card in after.cards:
        fault = fault_of(card)
        if fault and card.uuid not in was_faulty:
            # The MIG slices of a card share its fault.
            if fault.id is None or fault.id not in announced:
                payload = fault.model_dump(include={"reason", "remedy"})
                cluster.emit("gpu_faulty", source="worker", host=host, gpu=card.index, **payload)
            announced.add(fault.id)
        # While the driver is at fault, a reading says nothing of the cards.
        elif not fault and card.uuid in was_faulty and not after.gpu_fault:
            cluster.emit("gpu_recovered", source="worker", host=host, gpu=card.index)


def dismiss_faults(worker: Worker, gpu: int | None) -> None:
    """Have the agent forget the remembered faults of one card, or of all.

    A fault that the driver still reports has no id, and cannot be dismissed.
    """
    worker.dismissed_faults = [
        card.fault.id
        for card in worker.reading.cards
        if card.fault
        and card.fault.id
        and (gpu in (None, card.index) or card.fault.id in worker.dismissed_faults)
    ]


def card_warnings(worker: Worker) -> list[str]:
    """Return a sentence or two for each card that has a fault or has been slowed down."""
    warnings = []
    for card in worker.reading.cards:
        if card.fault:
            warnings.append(
                f"GPU {card.index} takes no jobs: {card.fault.reason}. {card.fault.remedy}"
            )
        elif card.slowdown:
            warnings.append(
                f"GPU {card.index} is throttled ({card.slowdown}); check its cooling and power."
            )
    return warnings

"""Tracks the processes outside the queue that keep a card busy, even with little memory.

Such a card is not given out whole. A trainer pauses between epochs, and a waiting job would take
its card at the first low reading, so a process stays busy for a while after its last high one.
"""

from gpudeck.models.worker import CardProcess, CardReading
from gpudeck_broker.core.model import Worker

BUSY_FROM_PERCENT = 20
BUSY_FOR_S = 300


def update_busy_outsiders(worker: Worker, now: float) -> bool:
    """Bring `worker.busy_outsiders` up to its reading, and return whether the set has changed."""
    busy = {}
    for card in worker.reading.cards:
        outsiders = [process for process in card.processes if process.attempt is None]
        if not outsiders:
            continue
        is_claimed = any(card.uuid in each.task.claim.cards for each in worker.attempts.values())
        for process in outsiders:
            key = (card.uuid, process.pid)
            last_busy_at = worker.busy_outsiders.get(key)
            if _is_busy(card, process, is_claimed):
                busy[key] = now
            elif last_busy_at is not None and now - last_busy_at < BUSY_FOR_S:
                busy[key] = last_busy_at
    has_changed = busy.keys() != worker.busy_outsiders.keys()
    worker.busy_outsiders = busy
    return has_changed


def _is_busy(card: CardReading, process: CardProcess, is_claimed: bool) -> bool:
    """Tell whether a reading shows an outside process at work. A desktop's drawing is no work."""
    # A process with no known user is in another PID namespace, and may be the card's own job.
    if process.graphics_only or (is_claimed and process.user is None):
        return False
    percent = process.utilization
    if percent is None and not is_claimed and not any(each.attempt for each in card.processes):
        percent = card.utilization
    return (percent or 0) >= BUSY_FROM_PERCENT

"""Inspects an ended job's cards, before the broker is told that the cards are free.

So the broker knows of a fault before it places the next job, or the retry of this one, and a job
that failed on a faulty card can say so.
"""

from collections.abc import Callable
from dataclasses import dataclass
from threading import Thread

from gpudeck.models.agent import Claim
from gpudeck.models.state import Ending
from gpudeck.models.worker import CardReading
from gpudeck_agent.attempts import AttemptStore, TrackedAttempt
from gpudeck_agent.executors.base import Gone
from gpudeck_agent.gpus import vendor_of
from gpudeck_agent.gpus.health import WatchedCards, run_health_check

# A card's fault makes a job crash or hang. Any other ending has a cause of its own.
_ENDINGS_THAT_A_FAULT_EXPLAINS = {
    None,
    Ending.EXIT_CODE,
    Ending.SIGNAL,
    Ending.IDLE_TIMEOUT,
    Ending.PEER_LOST,
}


@dataclass
class CardInspector:
    """Checks the cards of each attempt that has failed or, with a health check, of every one."""

    host: str
    store: AttemptStore
    watched: WatchedCards
    read_cards: Callable[[], list[CardReading]]
    """Takes a new reading."""
    health_check: str | None
    tell_broker: Callable[[], None] = lambda: None
    """Sends a heartbeat, and waits a little for the broker to have it."""

    def is_needed(self, attempt: TrackedAttempt) -> bool:
        """Return whether an ended attempt must wait for `inspect`."""
        has_used_cards = attempt.assignment.claim.cards and attempt.status.started_at is not None
        return bool(has_used_cards and (self.health_check or _could_be_gpu_fault(attempt)))

    def inspect(self, attempt: TrackedAttempt) -> Gone | None:
        """Check an attempt's cards, and return the fault that ended the attempt, if one did.

        This may take minutes, and so must not run on the loop.
        """
        uuids = attempt.assignment.claim.cards
        if self.health_check:
            self._run_health_checks(self.health_check, uuids)
        faulty = [card for card in self.read_cards() if card.uuid in uuids and card.is_faulty]
        if not faulty:
            return None
        self.tell_broker()
        if not _could_be_gpu_fault(attempt):
            return None
        card = faulty[0]
        reason = card.fault.reason if card.fault else card.lost
        detail = f"The job failed on GPU {card.index} of {self.host}, which is faulty: {reason}."
        return Gone(Ending.FAULTY_GPU, detail)

    def _run_health_checks(self, command: str, uuids: list[str]) -> None:
        """Check the cards side by side. A card that another job shares waits for that job's end."""
        cards = self.read_cards()
        in_use = {uuid for other in self.store.running() for uuid in other.assignment.claim.cards}

        def check(card: CardReading) -> None:
            claim = Claim(cards=[card.uuid], gpu_indices=[card.index])
            fault = run_health_check(command, card, vendor_of(cards).environment(claim, cards))
            if fault:
                self.watched.remember(card.uuid, fault)

        due = [card for card in cards if card.uuid in set(uuids) - in_use and not card.is_faulty]
        # Daemon threads, unlike a pool's, do not hold up the agent's exit.
        threads = [Thread(target=check, args=(card,), daemon=True) for card in due]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()


def _could_be_gpu_fault(attempt: TrackedAttempt) -> bool:
    """Return whether an attempt failed in a way that a faulty GPU could have caused."""
    return attempt.status.has_failed and attempt.status.reason in _ENDINGS_THAT_A_FAULT_EXPLAINS

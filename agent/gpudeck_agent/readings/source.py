"""What every source of card readings offers."""

from typing import NamedTuple, Protocol

from gpudeck.models.worker import CardReading


class CardsReading(NamedTuple):
    """With a `fault`, the cards are those last seen, without their live readings."""

    cards: list[CardReading]
    fault: str | None = None


class CardSource(Protocol):
    def read(self) -> CardsReading:
        """Never raises, and blocks for about a second at most. For one thread at a time."""

    def close(self) -> None: ...

from tests.support.local import deck, shared_deck

__all__ = ["deck", "shared_deck"]

from harness.waiting import until

__all__ = ["until"]

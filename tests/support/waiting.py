from perf.rig.waiting import until

__all__ = ["until"]

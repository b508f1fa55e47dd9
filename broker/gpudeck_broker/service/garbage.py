"""Keeps Python's cycle collector from walking the whole queue, which stops every request."""

import gc

from gpudeck_broker.core.changes import Changes
from gpudeck_broker.core.cluster import Cluster

_YOUNG_OBJECTS = 20_000
_JOBS_PER_FREEZE = 10_000
# A freeze also catches the garbage of open requests, so all is looked at again now and then.
_FREEZES_PER_SWEEP = 20


class Freezer:
    """It sets the collector of the whole process. Frozen jobs are still freed when they end."""

    def __init__(self) -> None:
        gc.set_threshold(_YOUNG_OBJECTS)
        self._frozen_jobs = self._freezes = 0

    def committed(self, cluster: Cluster, changes: Changes) -> None:
        self._frozen_jobs = min(self._frozen_jobs, len(cluster.jobs))
        if len(cluster.jobs) >= self._frozen_jobs + _JOBS_PER_FREEZE:
            self._freezes += 1
            if self._freezes % _FREEZES_PER_SWEEP == 0:
                gc.unfreeze()
                gc.collect()
            gc.freeze()
            self._frozen_jobs = len(cluster.jobs)

    def reset(self) -> None:
        """The next freeze is a sweep, for the old cluster has cycles."""
        self._frozen_jobs, self._freezes = 0, -1

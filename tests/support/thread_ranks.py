"""Ranks that are threads, so that a test can try many jobs quickly."""

import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

from sureframe.datasets.ranks import Ranks


def on_ranks(count, job):
    """The results of ``job(rank)``, run in a thread for each rank."""
    barrier = threading.Barrier(count, timeout=60)
    values = [None] * count
    local = threading.local()

    class ThreadRanks(Ranks):
        def gather(self, value):
            values[self.rank] = value
            barrier.wait()
            gathered = list(values)
            barrier.wait()
            return gathered

        def total(self, counts, names):
            return sum(self.gather(Counter(counts)), Counter())

        def start_together(self, settings):
            assert self.gather(settings) == [settings] * count

    def run(rank):
        local.ranks = ThreadRanks(rank, count)
        return job(rank)

    with (
        mock.patch.object(Ranks, "current", lambda group=None: local.ranks),
        ThreadPoolExecutor(count) as threads,
    ):
        return list(threads.map(run, range(count)))

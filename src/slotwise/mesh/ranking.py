"""The workers that could take work now, kept in order, so that choosing one seldom looks at a second."""

from bisect import bisect_left, insort
from collections.abc import Iterator
from operator import itemgetter

from slotwise.mesh.eligibility import Rank, rank
from slotwise.mesh.records import Worker, Workload

_Group = tuple[str, str, str | None]
"""A tenant, an application, and a model that is loaded or None for all their workers."""


class Ranking:
    def __init__(self) -> None:
        self._groups: dict[_Group, list[Rank]] = {}
        self._entries: dict[str, tuple[Rank, list[_Group]]] = {}

    def update(self, worker: Worker) -> None:
        self._remove(worker.worker_id)
        if worker.lifecycle != "READY" or worker.health != "HEALTHY":
            return
        loaded = {model.name for model in worker.models or () if model.loaded}
        groups = [(worker.tenant_id, worker.application_id, model) for model in (None, *loaded)]
        self._entries[worker.worker_id] = (its_rank := rank(worker)), groups
        for group in groups:
            insort(self._groups.setdefault(group, []), its_rank)

    def candidates(self, workload: Workload, among: set[str]) -> Iterator[str]:
        """Worker ids, the best first. One with the model loaded comes up again among the rest."""
        for model in (None,) if workload.model is None else (workload.model, None):
            ranks = self._groups.get((workload.tenant_id, workload.application_id, model), ())
            yield from filter(among.__contains__, map(itemgetter(-1), ranks))

    def _remove(self, worker_id: str) -> None:
        if (entry := self._entries.pop(worker_id, None)) is None:
            return
        its_rank, groups = entry
        for group in groups:
            ranks = self._groups[group]
            del ranks[bisect_left(ranks, its_rank)]
            if not ranks:
                del self._groups[group]

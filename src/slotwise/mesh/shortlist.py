"""The workers that could take work now, kept in order, so that choosing one seldom looks at a second."""

from bisect import bisect_left, insort
from collections.abc import Iterator
from operator import itemgetter

from slotwise.mesh.eligibility import Rank, rank
from slotwise.mesh.records import Worker, Workload

_Shelf = tuple[str, str, str | None]
"""A tenant, an application, and a model that is loaded or None for all their workers."""


class Shortlist:
    def __init__(self) -> None:
        self._shelves: dict[_Shelf, list[Rank]] = {}
        self._filed: dict[str, tuple[Rank, list[_Shelf]]] = {}

    def update(self, worker: Worker) -> None:
        self._remove(worker.worker_id)
        if worker.lifecycle != "READY" or worker.health != "HEALTHY":
            return
        loaded = {model.name for model in worker.models or () if model.loaded}
        shelves = [(worker.tenant_id, worker.application_id, model) for model in (None, *loaded)]
        self._filed[worker.worker_id] = (place := rank(worker)), shelves
        for shelf in shelves:
            insort(self._shelves.setdefault(shelf, []), place)

    def candidates(self, workload: Workload, among: set[str]) -> Iterator[str]:
        """Worker ids, the best first. One with the model loaded comes up again among the rest."""
        for model in (None,) if workload.model is None else (workload.model, None):
            places = self._shelves.get((workload.tenant_id, workload.application_id, model), ())
            yield from filter(among.__contains__, map(itemgetter(-1), places))

    def _remove(self, worker_id: str) -> None:
        if (filed := self._filed.pop(worker_id, None)) is None:
            return
        place, shelves = filed
        for shelf in shelves:
            places = self._shelves[shelf]
            del places[bisect_left(places, place)]
            if not places:
                del self._shelves[shelf]

"""Durations, counted by size."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self


@dataclass(slots=True)
class Histogram:
    """For one writer. prometheus-client's own takes two locks and walks its buckets at each observation."""

    bounds_s: Sequence[float]
    counts: list[int]
    """Not cumulative. The last is for what exceeds every bound."""
    sum_s: float = 0.0

    @classmethod
    def empty(cls, bounds_s: Sequence[float]) -> Self:
        return cls(bounds_s, [0] * (len(bounds_s) + 1))

    def copy(self) -> Self:
        return replace(self, counts=self.counts.copy())

    def observe(self, seconds: float) -> None:
        self.counts[bisect_left(self.bounds_s, seconds)] += 1
        self.sum_s += seconds

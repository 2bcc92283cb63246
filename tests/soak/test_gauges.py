import random

import pytest

from tests.soak.gauges import Sample, leaks

GROWTH = {"growth_mib": 3, "growth_count": 3}
STEADY = Sample(anonymous_mib=50, mapped_mib=30, descriptors=40, threads=8, children=2)


def series(gauge, extra):
    """Ten minutes of samples, in which one gauge has `extra(second)` more."""
    return [STEADY._replace(**{gauge: getattr(STEADY, gauge) + extra(second)}) for second in range(600)]


@pytest.mark.parametrize("gauge", ["anonymous_mib", "descriptors", "threads", "children"])
def test_one_more_each_minute_is_a_leak_even_amid_noise(gauge):
    noise = random.Random(1)
    assert leaks(series(gauge, lambda second: second // 60 + noise.randrange(10)), **GROWTH) == [gauge]


def test_warming_up_and_bursts_are_not_leaks():
    assert leaks(series("anonymous_mib", lambda second: min(second, 150)), **GROWTH) == []
    assert leaks(series("descriptors", lambda second: 500 * (second > 470)), **GROWTH) == []

"""The core's operations as pytest-benchmark cases, grouped so that each table compares like with like."""

import pytest

from bench.core import Backlog, Pipeline, baseline, native

STEPS = 500


@pytest.mark.benchmark(group="32 cycles of enqueue, admit and release")
@pytest.mark.parametrize("opened", [native, baseline])
def test_cycles(benchmark, opened):
    with opened() as scheduler:
        benchmark(Pipeline(scheduler).step)


@pytest.mark.benchmark(group="32 cycles behind a backlog")
@pytest.mark.parametrize("bases", ["one", "distinct"])
@pytest.mark.parametrize("depth", [1_000, 100_000])
def test_cycles_behind_a_backlog(benchmark, depth, bases):
    with native() as scheduler:
        backlog = Backlog(scheduler, depth, bases == "distinct")
        backlog.plan(STEPS)
        benchmark.pedantic(backlog.step, rounds=STEPS)
        assert scheduler.status().aggregate.queue_depth == depth


@pytest.mark.benchmark(group="status")
@pytest.mark.parametrize("depth", [1_000, 100_000])
def test_status(benchmark, depth):
    with native() as scheduler:
        Backlog(scheduler, depth, distinct_bases=True)
        assert benchmark(scheduler.status).aggregate.queue_depth == depth

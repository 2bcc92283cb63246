"""What `execution.placement` asks of a worker."""

import pytest

from slotwise import InvalidDefinition, Job
from tests.support.jobs import container, job, op


@pytest.mark.parametrize("amounts", [("16GiB", "1GiB"), ("1GiB", "16GiB"), (2, "16GiB")])
def test_ops_that_share_a_worker_ask_for_the_largest_amount(amounts):
    volumes = [{"name": "shared", "dest": "/shared"}]
    ops = (
        container(f"op{n}", volumes=volumes, placement={"resources": {"memory": amount}})
        for n, amount in enumerate(amounts)
    )
    for each in Job(job(*ops)).create_operation_map().values():
        assert each["execution"]["placement"]["resources"] == {"memory": "16GiB"}


@pytest.mark.parametrize("amount", ["lots", -1, True, [1]])
def test_an_amount_that_is_none_is_refused_by_validation(amount):
    with pytest.raises(InvalidDefinition, match=r"placement\.resources\.memory: expected .*8GiB"):
        Job(job(op("a", placement={"resources": {"memory": amount}})))

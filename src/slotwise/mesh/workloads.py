"""A model, or an op's `execution.placement`, as a workload."""

from slotwise.jobs.format.definition import Op, Placement
from slotwise.mesh.records import Workload, amounts


def model_workload(name: str, tenant_id: str, application_id: str) -> Workload:
    return Workload(tenant_id=tenant_id, application_id=application_id, model=name)


def op_workload(op: Op, tenant_id: str, application_id: str) -> Workload:
    placement = op.execution.placement or Placement()
    return Workload(
        tenant_id=tenant_id,
        application_id=application_id,
        kind=op.type,
        capabilities=tuple(placement.capabilities),
        labels=placement.labels,
        resources=amounts(placement.resources, "execution.placement.resources"),
        pool=placement.pool,
    )

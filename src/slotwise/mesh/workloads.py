"""An op's `execution.placement` as a workload."""

from slotwise.jobs.definition import Op, Placement
from slotwise.mesh.records import Workload, amounts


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

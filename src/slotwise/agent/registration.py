"""What a worker says of itself."""

from slotwise import __version__, limits
from slotwise.mesh.records import INFERENCE, VRAM, Capacity, OfferedModel, Registration, amounts
from slotwise.mesh.settings import WorkerSettings
from slotwise.runners.system import SystemInfo


def describe(
    name: str,
    settings: WorkerSettings,
    system: SystemInfo,
    models: tuple[OfferedModel, ...],
    *,
    containers: bool,
) -> Registration:
    max_ops = system.cpu_count if settings.max_ops is None else settings.max_ops
    accepts = {
        INFERENCE: True,
        "inference/chat": max_ops,
        "process/run": max_ops and settings.host_processes,
        "container/run": max_ops and containers,
        "container/create-volume": max_ops and containers,
    }
    detected: dict[str, float] = {
        "cpu": system.cpu_count,
        "memory": system.total_memory,
        "gpu": len(system.gpus),
        VRAM: max((gpu.total_memory_bytes for gpu in system.gpus), default=0),
    }
    return Registration(
        name=name,
        runtime=settings.runtime,
        version=__version__,
        capabilities=settings.capabilities,
        workload_kinds=tuple(kind for kind, accepted in accepts.items() if accepted),
        resource_profile=detected | amounts(settings.resource_profile, "resource_profile"),
        labels=settings.labels,
        capacity=Capacity(min(max_ops + sum(model.slots for model in models), limits.WORKER_CONCURRENCY)),
        models=models,
        max_ops=max_ops,
    )

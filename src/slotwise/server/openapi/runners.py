"""Runners and the machine."""

from typing import Annotated, Final

from msgspec import Struct

from slotwise import limits
from slotwise.runners.instance import RunnerStatus
from slotwise.runners.reservation import Reservation
from slotwise.runners.system import SystemInfo
from slotwise.server.openapi.operation import JSON_LINES, Operation, about, between
from slotwise.server.routes.pulls import PullRequest
from slotwise.server.routes.runners import LARGEST_INTEGER, LoadRequest
from slotwise.telemetry.types import LogPage


class Runner(Struct):
    id: str
    pid: int | None
    status: RunnerStatus
    model: str
    model_path: str
    backend: str
    address: str
    parallel: int | None
    num_ctx: int | None
    started_at_ms: int
    last_used_at_ms: int
    error: str | None


class LoadedRunner(Runner):
    pinned: bool
    memory_bytes: int
    prompt_cache_bytes: int
    gpu_bytes: int
    devices: list[str]
    expires_at_ms: int | None


class Runners(Struct):
    runners: list[LoadedRunner]


class Budget(Struct):
    device: str
    budget_bytes: int
    planned_bytes: int


class System(SystemInfo, frozen=True, kw_only=True):
    budgets: list[Budget]
    reservations: list[Reservation]


_RUNNER: Final = "/v1/runners/{runner_or_model}"

OPERATIONS: Final = [
    Operation("GET /v1/runners", "list_runners", "List the runners", gives=Runners),
    Operation("POST /v1/runners", "load_runner", "Load a model", takes=LoadRequest, gives=LoadedRunner),
    Operation(f"GET {_RUNNER}", "get_runner", "Get a runner", gives=LoadedRunner),
    Operation(
        f"DELETE {_RUNNER}",
        "stop_runner",
        "Unload a model",
        gives=Runner,
        query={"force": Annotated[bool, about("Do not wait for its requests.")]},
    ),
    Operation(
        f"GET {_RUNNER}/logs",
        "get_runner_logs",
        "Read a runner's output",
        gives=LogPage,
        query={
            "after": Annotated[int, between(0, LARGEST_INTEGER, "The `next_after` of the last page.")],
            "tail": Annotated[int, between(0, LARGEST_INTEGER, "Start so many entries from the end.")],
            "limit": Annotated[int, between(1, limits.RUNNER_LOG_PAGE)],
        },
    ),
    Operation("GET /v1/system", "get_system", "Get the machine's memory, GPUs and plan", gives=System),
    Operation(
        "GET /v1/system/reserve",
        "reserve_gpu",
        "Hold GPU memory for as long as the connection lasts",
        websocket="`{devices, env}` once the memory is free, or an error.",
        query={"size_bytes": Annotated[int, between(0, LARGEST_INTEGER, "By default, a whole GPU.")]},
    ),
    Operation(
        "POST /v1/models/pull",
        "pull_model",
        "Download a model from Hugging Face and serve it",
        takes=PullRequest,
        media=(JSON_LINES,),
    ),
]

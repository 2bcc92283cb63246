"""Every limit that Slotwise enforces. `docs/limits.md` lists them for users."""

from typing import Final

KIB: Final = 1 << 10
MIB: Final = 1 << 20
GIB: Final = 1 << 30
DAY_MS: Final = 86_400_000

ID_BYTES: Final = 200
NESTING: Final = 64

COMMAND_BYTES: Final = 64 * KIB
BATCH_COMMANDS: Final = 10_000
BATCH_BYTES: Final = 8 * MIB
DEFAULT_MAX_QUEUE: Final = 100_000
MAX_QUEUE: Final = 10_000_000
CAPACITY: Final = 1_000_000
RESOURCES: Final = 10_000
HISTORY: Final = 1_000_000
REQUEST_SLOTS: Final = 1_024
DURATION_MS: Final = 365 * DAY_MS
# These two keep a score, aging included, well inside 64 bits.
PRIORITY: Final = 10**12
AGING_WEIGHT: Final = 100_000
COUNT: Final = 2**31 - 1
ERROR_MESSAGE_CHARS: Final = 1_000
EXACT_POSITION: Final = 1_000
STATUS_QUEUE: Final = 1_000

HEAD_BYTES: Final = 16 * KIB
SLOW_SENDER_MS: Final = 30_000
IDLE_CONNECTION_MS: Final = 3_600_000

INFERENCE_BODY_BYTES: Final = 64 * MIB

JOB_DEFINITION_BYTES: Final = 8 * MIB
JOB_OPS: Final = 10_000

TIMELINE_SPANS: Final = 5_000
# The upper bounds of a resource's histogram of waits. Its counts are stored, so these never change.
WAIT_BUCKETS_MS: Final = (
    1,
    10,
    50,
    100,
    250,
    500,
    1_000,
    2_500,
    5_000,
    10_000,
    30_000,
    60_000,
    300_000,
    1_800_000,
)

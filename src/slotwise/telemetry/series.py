"""An op's samples as a numpy array. Imported on first use, since numpy is slow to load."""

from typing import Final

import numpy as np
from numpy.typing import NDArray

from slotwise.core.stat_ring import thin
from slotwise.telemetry.types import MEASURES

Series = NDArray[np.void]
DTYPE: Final = np.dtype([("timestamp", np.int64), *((measure, np.float64) for measure in MEASURES)])


def select(samples: bytes, start_ms: int | None, end_ms: int | None, interval_ms: int) -> Series:
    """Both bounds are inclusive. Without an interval the result is a view of `samples`."""
    series = np.frombuffer(samples, DTYPE)
    if start_ms is not None:
        series = series[np.searchsorted(series["timestamp"], start_ms, "left") :]
    if end_ms is not None:
        series = series[: np.searchsorted(series["timestamp"], end_ms, "right")]
    return series[thin(series["timestamp"], interval_ms)] if interval_ms else series

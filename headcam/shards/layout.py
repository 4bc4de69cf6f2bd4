"""Which frame goes where."""

from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

_MAX_SHARD_FRAMES = 5000  # about 100 MB
_MIN_SHARD_FRAMES = 16
_READERS = 64


def shard_bounds(frames: int) -> list[tuple[int, int]]:
    """Row ranges that differ by at most one frame, in a number that splits evenly over readers."""
    if frames >= _READERS * _MIN_SHARD_FRAMES:
        count = _READERS * -(-frames // (_READERS * _MAX_SHARD_FRAMES))
    else:
        count = 1 << max((frames // _MIN_SHARD_FRAMES).bit_length() - 1, 0)
    return list(pairwise(number * frames // count for number in range(count + 1)))


def microseconds(time_s: NDArray[np.float64]) -> NDArray[np.uint64]:
    return np.rint(time_s * 1e6).astype(np.uint64)


def shuffle_ranks(video_lot: int, time_s: NDArray[np.float64]) -> NDArray[np.uint64]:
    """Sorting frames by these shuffles them.

    This is SplitMix64 and not NumPy's generator, whose output may change between releases.
    """
    x = microseconds(time_s) * np.uint64(0x9E3779B97F4A7C15) + np.uint64(video_lot)
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return np.asarray(x ^ (x >> np.uint64(31)), np.uint64)

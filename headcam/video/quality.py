"""A frame's light, contrast and sharpness, from a few of its lines while it is in the cache."""

from functools import cache

import numpy as np
from numpy.typing import NDArray

from headcam.schemas.quality import Quality

Lines = NDArray[np.float32]
"""Along the first axis, so that NumPy sees each shift as one unbroken run."""

_LINES = 16  # each way; each is also cut into this many segments
_NOISE = 8  # grey levels, in a segment's mean


def sharpness(rows: Lines, columns: Lines, brightness: float) -> float:
    """Fine detail over coarse detail, along the more blurred axis."""
    ratios, floor = [], (0.1 * brightness) ** 2 + 1  # or noise would pass for detail
    for lines in (rows, columns):
        steps = lines[1:] - lines[:-1]
        fine, coarse = steps[1:] - steps[:-1], lines[4:] - lines[:-4]
        ratios.append(np.vdot(fine, fine) / (np.vdot(coarse, coarse) + floor * coarse.size + 1e-9))
    return float(min(ratios) ** 0.5)


@cache
def _places(length: int) -> slice:
    step = max(length // _LINES, 1)
    first = max(length - step * (_LINES - 1), 0) // 2
    return slice(first, first + step * _LINES, step)


@cache
def _averaging(length: int) -> Lines:
    weights = np.arange(length) * _LINES // length == np.arange(_LINES)[:, None]
    return np.asarray(weights / np.maximum(weights.sum(1, keepdims=True), 1), np.float32)


class Meter:
    """Give it one video's frames in time order."""

    def __init__(self) -> None:
        self._view: Lines = np.empty(0, np.float32)

    def __call__(self, grey: NDArray[np.uint8]) -> Quality:
        height, width = grey.shape
        rows = grey[_places(height)].T.astype(np.float32, "C")
        columns = grey[:, _places(width)].astype(np.float32, "C")
        segments = np.concatenate([_averaging(width) @ rows, _averaging(height) @ columns], 1)
        brightness = float(rows.sum()) / rows.size
        variance = float(np.vdot(rows, rows)) / rows.size - brightness**2
        # Against the first frame of the view, so that a slow drift adds up.
        view = self._view
        repeats = view.shape == segments.shape and np.abs(segments - view).max() <= _NOISE
        self._view = view if repeats else segments
        detail = sharpness(rows, columns, brightness)
        return Quality(round(brightness), round(max(variance, 0) ** 0.5), detail, bool(repeats))

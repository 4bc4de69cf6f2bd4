"""Cut a video into spans, so that one long file can fill every core."""

from fractions import Fraction

import numpy as np
from numpy.typing import NDArray

from headcam.schemas.videos import Span

# Work is counted in decoded pixels. A span is about a minute of SAYCam, a second of one core.
SPAN_PIXELS = 640 * 480 * 30 * 60
_MIN_FRAME_PIXELS = 640 * 480 // 2  # small frames are not cheaper in proportion
_MAX_FRAME_PIXELS = 640 * 480 * 4  # keeps spans of large frames at 15 s, and so files few
_SPAN_BYTES = 32 << 20


def cut_spans(
    shown: NDArray[np.int64],
    sizes: NDArray[np.int64],
    keyframes: NDArray[np.bool_],
    frame_pixels: int,
    tick_s: Fraction,
    duration_s: float,
) -> tuple[Span, ...]:
    """Spans of about equal work. The arrays describe the frames in display order."""
    pixels = len(shown) * min(max(frame_pixels, _MIN_FRAME_PIXELS), _MAX_FRAME_PIXELS)
    count = max(round(pixels / SPAN_PIXELS), round(int(sizes.sum()) / _SPAN_BYTES), 1)
    candidates = np.flatnonzero(keyframes[1:]) + 1
    cuts: list[int] = []
    if count > 1 and len(candidates):
        ideal = np.arange(1, count) * len(shown) / count
        nearest = np.searchsorted((candidates[1:] + candidates[:-1]) / 2, ideal)
        cuts = np.unique(candidates[nearest]).tolist()

    def time_s(place: int) -> float:
        return float(int(shown[place] - shown[0]) * tick_s) if place < len(shown) else duration_s

    return tuple(
        Span(
            start=int(shown[first]) if first else None,
            end=int(shown[stop]) if stop < len(shown) else None,
            before=int(shown[first - 1]) if first else None,
            start_s=time_s(first),
            end_s=time_s(stop),
            frames=stop - first,
            size_bytes=int(sizes[first:stop].sum()),
        )
        for first, stop in zip([0, *cuts], [*cuts, len(shown)], strict=True)
    )

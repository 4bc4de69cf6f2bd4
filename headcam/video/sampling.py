"""Which frames are samples.

Sample k is the frame nearest to k/fps after the first displayed frame, for every such time up
to the last frame's, and the earlier frame wins a tie. So a frame is a sample if a sampling time
falls between the midpoints to its two neighbours. That needs no view of the whole video, which
is why spans can be decoded apart, and it cannot pick a frame twice.
"""

from collections.abc import Sequence
from fractions import Fraction

from headcam.schemas.videos import Interval, Probe


class Sampler:
    def __init__(self, probe: Probe, rate: Fraction, redacted: Sequence[Interval] = ()) -> None:
        self._origin = probe.origin
        self._tick_s = probe.tick_s.as_integer_ratio()
        self._samples, self._ticks = (rate * probe.tick_s).as_integer_ratio()
        self._redacted = redacted

    def time_s(self, timestamp: int) -> float:
        return (timestamp - self._origin) * self._tick_s[0] / self._tick_s[1]

    def takes(self, before: int | None, timestamp: int, after: int | None) -> bool:
        """Whether this frame is kept; `before` and `after` are None at the ends of the video."""
        passed = -1 if before is None else self._last_sample_by_midpoint(before, timestamp)
        reached = self._last_sample_by_midpoint(timestamp, timestamp if after is None else after)
        if reached <= passed:
            return False
        time_s = self.time_s(timestamp)
        return not any(start_s <= time_s <= end_s for start_s, end_s in self._redacted)

    def _last_sample_by_midpoint(self, earlier: int, later: int) -> int:
        return (earlier + later - 2 * self._origin) * self._samples // (2 * self._ticks)

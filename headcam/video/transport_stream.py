"""Find the holes in an MPEG transport stream, the format of camcorders (.mts) and captures.

Its demuxer notices a break a packet or two before it hands out the packet after the break, and
reports the seam between two joined files in the same way. Decode times tell which it was.
"""

_LOOKAHEAD_PACKETS = 4


class HoleFinder:
    def __init__(self) -> None:
        self._suspect_packets = 0
        self._dts: int | None = None
        self._step = 0
        self.lost_data = False

    def suspect(self) -> None:
        self._suspect_packets = _LOOKAHEAD_PACKETS

    def follows_hole(self, dts: int | None, is_keyframe: bool) -> bool:
        step = 0 if dts is None or self._dts is None else dts - self._dts
        is_hole = bool(self._suspect_packets) and step > 1.5 * self._step > 0
        if self._suspect_packets:
            self._suspect_packets -= 1
            self.lost_data |= is_hole or not (is_keyframe or self._suspect_packets)
            if is_hole or step < 0 or (is_keyframe and self._suspect_packets < 2):
                self._suspect_packets = 0
        self._dts, self._step = dts, step
        return is_hole

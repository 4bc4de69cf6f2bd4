"""FFmpeg reports success at a premature end, so compare the file with what it promises."""

import struct
from typing import BinaryIO

from headcam.video.container import Reader

_TRANSPORT_PACKET_SIZES = (188, 192, 204)


def is_truncated(reader: Reader, file: BinaryIO, last_dts: int | None) -> bool:
    """Call it once every packet has been read."""
    stream, container, size = reader.stream, reader.container.format.name, file.seek(0, 2)
    if container == "mpegts":
        return all(size % packet_size for packet_size in _TRANSPORT_PACKET_SIZES)
    if container == "avi" and last_dts is not None and last_dts < 0.99 * stream.frames - 3:
        return True
    if container.startswith("mov") and _last_box_is_cut(file, size):
        return True
    index = stream.index_entries
    return reader.ended_early or (len(index) > 0 and index[-1].pos + index[-1].size > size)


def _last_box_is_cut(file: BinaryIO, size: int) -> bool:
    start, kind, fragmented = 0, b"", False
    while start + 16 <= size:
        file.seek(start)
        length, kind, long_length = struct.unpack(">I4sQ", file.read(16))
        length = long_length if length == 1 else length
        if length < 8:
            return False
        start += length
        fragmented |= kind == b"moof"
    if start < size:  # a few bytes of the next fragment
        return fragmented
    return start > size and kind in (b"mdat", b"moof")  # phones append data of their own

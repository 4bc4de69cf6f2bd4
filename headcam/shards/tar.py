"""The bytes of a WebDataset sample. `tarfile` would spend longer on headers than on copying."""

import json
from typing import Any, NamedTuple

BLOCK = 512
END_OF_ARCHIVE = bytes(2 * BLOCK)
OVERHEAD_BYTES = 1850
"""What a sample usually takes besides its JPEG: headers, JSON, padding and its index row."""

META_FIELDS = ("video", "dataset", "subject", "age_days", "label", "split", "stereo", "turned")
"""What a sample's JSON holds of its recording. `time_s` follows."""

_DOT = ord(".")
# A ustar header, less name, size and checksum. Owner and time are zero: equal input, equal bytes.
_BEFORE_SIZE = b"0000644\0" + b"0000000\0" * 2
_BEFORE_CHECKSUM = b"00000000000\0"
_AFTER_CHECKSUM = (b"0" + bytes(100) + b"ustar\x0000").ljust(BLOCK - 156, b"\0")
_FIXED_SUM = sum(_BEFORE_SIZE + _BEFORE_CHECKSUM + b" " * 8 + _AFTER_CHECKSUM)


def _member(name: bytes, data: bytes) -> tuple[bytes, ...]:
    size = b"%011o\0" % len(data)
    checksum = b"%06o\0 " % (_FIXED_SUM + sum(name) + sum(size))
    header = (name.ljust(100, b"\0"), _BEFORE_SIZE, size, _BEFORE_CHECKSUM, checksum)
    return (*header, _AFTER_CHECKSUM, data, bytes(-len(data) % BLOCK))


def encode_record(key: str, jpg: bytes, meta: bytes, suffix: bytes = b".jpg") -> bytes:
    """`KEY.jpg` and `KEY.json` as two tar members. The JPEG starts one block in."""
    name = key.encode()
    return b"".join((*_member(name + suffix, jpg), *_member(name + b".json", meta)))


class Records(NamedTuple):
    keys: list[str]
    jpgs: list[bytes]
    jsons: list[bytes]
    """Still padded with zero bytes; `parse_jsons` reads them."""


def decode_records(data: bytes, starts: list[int], jpg_sizes: list[int]) -> Records:
    """`starts` has the end of the last record too."""
    spans = list(zip(starts, jpg_sizes, starts[1:], strict=False))
    return Records(
        [data[start : data.index(_DOT, start)].decode() for start, _, _ in spans],
        [data[start + BLOCK : start + BLOCK + size] for start, size, _ in spans],
        [data[start + 2 * BLOCK + size + -size % BLOCK : end] for start, size, end in spans],
    )


def parse_jsons(jsons: list[bytes]) -> list[dict[str, Any]]:
    return list(json.loads(b"[%b]" % b",".join(jsons).translate(None, b"\0")))

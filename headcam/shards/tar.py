"""The bytes of a WebDataset sample. `tarfile` would spend longer on headers than on copying."""

BLOCK = 512
END_OF_ARCHIVE = bytes(2 * BLOCK)
OVERHEAD_BYTES = 1850
"""What a sample usually takes besides its JPEG: headers, JSON, padding and its index row."""

META_FIELDS = ("video", "dataset", "subject", "age_days", "label", "split", "stereo", "turned")
"""What a sample's JSON holds of its recording. `time_s` follows."""
Record = tuple[str, bytes, bytes]
"""A key, a JPEG and its JSON."""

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


def encode_record(key: str, jpg: bytes, meta: bytes) -> bytes:
    """`KEY.jpg` and `KEY.json` as two tar members. The JPEG starts one block in."""
    name = key.encode()
    return b"".join((*_member(name + b".jpg", jpg), *_member(name + b".json", meta)))


def decode_record(data: bytes, start: int, end: int, jpg_size: int) -> Record:
    jpg_end = start + BLOCK + jpg_size
    meta_start = jpg_end + -jpg_size % BLOCK + BLOCK
    padding = data.find(0, meta_start, end)
    return (
        data[start : data.index(b".", start)].decode(),
        data[start + BLOCK : jpg_end],
        data[meta_start : padding if padding > 0 else end],
    )

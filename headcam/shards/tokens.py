"""A token set's samples: `KEY.npy`, a square of 16-bit VQGAN codes, in the place of `KEY.jpg`."""

import io

import numpy as np
from numpy.typing import NDArray


def are_tokens(payload: bytes) -> bool:
    return payload.startswith(np.lib.format.MAGIC_PREFIX)


def suffix_of(payload: bytes) -> bytes:
    return b".npy" if are_tokens(payload) else b".jpg"


def encode_tokens(square: NDArray[np.integer]) -> bytes:
    np.save(file := io.BytesIO(), square.astype("<u2"))
    return file.getvalue()


def decode_tokens(payloads: list[bytes]) -> NDArray[np.uint16]:
    """A row for each. Samples of one codebook share their header, so only one is parsed."""
    count = np.load(io.BytesIO(payloads[0])).size
    return np.frombuffer(b"".join(payloads), "<u2").reshape(len(payloads), -1)[:, -count:]

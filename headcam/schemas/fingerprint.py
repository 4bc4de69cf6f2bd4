"""Names for outputs, derived from everything that decides their content."""

import json

import xxhash


def fingerprint(*parts: object) -> str:
    """32 hexadecimal digits for JSON-like values; the same on every machine and in every run."""
    return xxhash.xxh3_128_hexdigest(json.dumps(parts, sort_keys=True).encode())

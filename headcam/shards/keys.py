"""A key is `DATASET_HASH_MICROSECONDS`. The video's hash, unlike its name, tells nothing."""

TIME_DIGITS = 12


def key_start(dataset: str, content_id: str) -> str:
    """What the keys of one video share."""
    return f"{dataset}_{content_id[:16]}_"

"""A key is `DATASET_HASH_MICROSECONDS`. The video's hash, unlike its name, tells nothing."""

TIME_DIGITS = 12


def key_start(dataset: str, video_id: str) -> str:
    """What the keys of one video share."""
    return f"{dataset}_{video_id}_"

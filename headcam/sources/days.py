"""Recordings of one day show the same scene, so a split must not part them."""

from bisect import bisect
from collections.abc import Iterable, Mapping
from itertools import accumulate

from headcam.schemas.fingerprint import fingerprint
from headcam.schemas.videos import Video


def day_of(video: Video) -> str:
    """An opaque id. Where the age is unknown, each recording is a day of its own."""
    recording = video.recording
    if recording.subject and recording.age_days is not None:
        return fingerprint(recording.subject, recording.age_days)[:16]
    named = video.probe.content_id if recording.dataset == "folder" else recording.identity
    return fingerprint(named)[:16]


def split_days(days: Iterable[str], shares: Mapping[str, float], seed: object) -> dict[str, str]:
    """Each day's split. Days draw their own lots, so that they stay put when others are added.

    The exception is a split that would be empty, which takes a day from the fullest.
    """
    names = [name for name, share in shares.items() if share]
    bounds = [end / sum(shares.values()) for end in accumulate(shares[name] for name in names)]
    lots = {day: int(fingerprint("split", seed, day)[:12], 16) / 16**12 for day in days}
    members: dict[str, list[str]] = {name: [] for name in names}
    for day in sorted(lots, key=lots.__getitem__):
        members[names[bisect(bounds[:-1], lots[day])]].append(day)
    for place, name in enumerate(names):
        fullest = max(names, key=lambda other: len(members[other]))
        if not members[name] and len(members[fullest]) > (place > 0):
            members[name].append(members[fullest].pop(0 if place < names.index(fullest) else -1))
    return {day: name for name in names for day in members[name]}

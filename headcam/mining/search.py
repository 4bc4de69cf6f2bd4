"""Find the tracks that end, with few calls of the detector.

It looks once a second. Where a steady track is then missing, it halves the gap until it has the
last frame with the object, and looks at the frames around that one.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import islice, pairwise
from typing import NamedTuple

from headcam.mining.judge import Verdict, frames_after, judge
from headcam.mining.linking import MAX_CARRIED_S, link
from headcam.mining.tracks import Scene, Track
from headcam.models.detector import Detection

Look = Callable[[Sequence[int]], Mapping[int, Sequence[Detection]]]
"""The detections in each of the frames."""


class Ending(NamedTuple):
    name: str
    track: Track
    verdict: Verdict


def find_endings(
    look: Look, scene: Scene, names: Iterable[str], first_looks: Sequence[int]
) -> tuple[list[Ending], set[str]]:
    """The ends of steady tracks, and the names of all that was seen steadily."""
    seen = dict(look(first_looks))
    endings, steady = [], set()
    for name in sorted({d.name for found in seen.values() for d in found}.intersection(names)):
        # Each class starts from the same frames, whichever others are sought.
        frames = {frame: seen[frame] for frame in first_looks}
        while True:
            tracks = link({f: [d for d in ds if d.name == name] for f, ds in frames.items()}, scene)
            wanted = {f for track in tracks for f in _next_looks(track, tracks, frames, scene)}
            if not (
                wanted := {f for f in wanted - frames.keys() if 0 <= f < len(scene.reel.times)}
            ):
                break
            frames |= look(sorted(wanted))
        for track in (track for track in tracks if track.is_steady(scene.confidence)):
            steady.add(name)
            if track.last_misses:
                endings.append(Ending(name, track, judge(track, tracks, scene)))
    return endings, steady


def _next_looks(
    track: Track, others: list[Track], looked: Mapping[int, object], scene: Scene
) -> Iterator[int]:
    if track.is_small(scene):
        return
    # One miss does not end a track, yet the object may have been gone for long enough.
    for count, (before, after) in enumerate(pairwise(track.hits), 1):
        is_long = after.time_s - before.time_s > scene.gone_s + 0.15
        if is_long and (missed := track.until(count).last_misses):
            halfway = (before.frame + missed[0] + 1) // 2
            yield halfway if halfway < missed[0] else halfway + 2
    recent = track.within(4)
    if not track.last_misses or len(recent) < 2 or track.carried_s >= MAX_CARRIED_S:
        return
    if track.hits[-1].time_s + scene.gone_s > scene.reel.times[-1] + 0.05:
        return
    sure = [hit for hit in recent if hit.score >= scene.confidence]
    if len(sure) < 2:  # its pixels stayed; does the detector say so twice?
        neighbours = (hit.frame + step for hit in sure for step in (1, -1))
        yield from islice((frame for frame in neighbours if frame not in looked), 1)
        return

    last, missed_at = track.hits[-1].frame, track.last_misses[0]
    if missed_at > last + 1:
        yield (last + missed_at) // 2
        return
    for frame in range(last - 1, max(track.hits[-2].frame, last - 3), -1):  # how did it go?
        if frame not in looked:
            yield frame
            return
    # Is it gone? The pixels may settle that. Else no more than two frames in a row go unseen.
    gone, reached = frames_after(track, scene), last
    for frame in gone:
        if frame in looked:
            reached = frame
        elif frame - reached == 3:
            if not judge(track, others, scene).reason:
                yield frame
            return

"""Link one class's detections into tracks."""

from collections.abc import Mapping, Sequence
from itertools import pairwise

import numpy as np

from headcam.mining.appearance import locate
from headcam.mining.survey import Values
from headcam.mining.tracks import Hit, Scene, Track, overlap, own_velocity, travel
from headcam.models.detector import Detection

MAX_CARRIED_S = 3.7


def link(detections: Mapping[int, Sequence[Detection]], scene: Scene) -> list[Track]:
    """`detections` has every frame that was looked at, at any spacing."""
    tracks: list[Track] = []
    alive: list[Track] = []
    frames = sorted(detections)
    for number, frame in enumerate(frames):
        time_s = float(scene.reel.times[frame])
        alive = [track for track in alive if not _has_ended(track, time_s, scene)]
        hits = _distinct(detections[frame], frame, time_s)
        pairs = [
            (_mismatch(t, h, scene), i, j) for i, t in enumerate(alive) for j, h in enumerate(hits)
        ]
        unmatched, unclaimed = dict(enumerate(alive)), dict(enumerate(hits))
        for mismatch, i, j in sorted(pairs):
            if mismatch < 1 and i in unmatched and j in unclaimed:
                unmatched.pop(i).hits.append(unclaimed.pop(j))
        for track in unmatched.values():  # detectors flicker
            box = locate(track, alive, frame, scene) if track.carried_s < MAX_CARRIED_S else None
            if box is None:
                track.misses.append(frame)
                continue
            # It may have moved further than was expected, and have been detected there.
            same = next((j for j, hit in unclaimed.items() if overlap(hit.box, box) > 0.7), None)
            track.hits.append(Hit(frame, time_s, 0, box) if same is None else unclaimed.pop(same))
        # An unsure detection can carry a track on, but not begin one.
        new = [Track([hit]) for hit in unclaimed.values() if hit.score >= scene.confidence]
        for track in new:
            _carry_back(track, alive, frames[max(number - 2, 0) : number], scene)
        alive += new
        tracks += new
    return tracks


def every_box(track: Track, start: int, scene: Scene) -> dict[int, Values]:
    """By frame from `start` on, also where the detector did not look."""
    boxes, camera = {}, scene.survey.camera
    for count, (before, after) in enumerate(pairwise(track.hits), 1):
        known = track.until(count) if any(hit.score for hit in track.hits[:count]) else None
        for frame in range(max(before.frame, start), after.frame):
            share = (frame - before.frame) / (after.frame - before.frame)
            ends = np.array([h.box + camera[frame] - camera[h.frame] for h in (before, after)])
            boxes[frame] = ((1 - share) * ends[0] + share * ends[1]).clip(0, 1)
            found = locate(known, [], frame, scene) if known and share else None
            between = np.array([ends[:, 0].min(0), ends[:, 1].max(0)])
            if found is not None and overlap(found, between) > 0.5:  # else it is a twin
                boxes[frame] = found
    return boxes | {track.hits[-1].frame: track.hits[-1].box}


def _carry_back(track: Track, others: list[Track], frames: list[int], scene: Scene) -> None:
    """The detector may have missed it at first."""
    first = Track(track.hits[:1])
    for frame in reversed(frames):
        if (box := locate(first, others, frame, scene)) is None:
            return
        track.hits.insert(0, Hit(frame, float(scene.reel.times[frame]), 0, box))


def _has_ended(track: Track, time_s: float, scene: Scene) -> bool:
    return len(track.last_misses) > 1 and time_s - track.hits[-1].time_s > scene.gone_s + 0.15


def _distinct(detections: Sequence[Detection], frame: int, time_s: float) -> list[Hit]:
    """Detectors also box an object twice, or a part of it."""
    kept: list[Hit] = []
    for _, score, box in sorted(detections, key=lambda detection: -detection.score):
        hit = Hit(frame, time_s, score, np.array(box).reshape(2, 2))
        if hit.size.min() > 0 and all(overlap(hit.box, other.box) < 0.8 for other in kept):
            kept.append(hit)
    return kept


def _mismatch(track: Track, hit: Hit, scene: Scene) -> float:
    """Below 1 if the hit can be the track's."""
    last = track.hits[-1]
    elapsed_s = hit.time_s - last.time_s
    head = scene.survey.camera[hit.frame] - scene.survey.camera[last.frame]
    own = own_velocity(track.hits[-2:], scene) * min(elapsed_s, 0.6)
    # It lies still, or moves on, or is carried along with the head.
    errors = (travel(last, hit) - np.array([head, head + own, (0, 0)])) * scene.square
    distance = (np.hypot(*errors.T) + np.array([0, 0, 0.05])).min()
    size = (last.size * scene.square).prod() ** 0.5
    reach = 0.6 * size + 0.12 + 0.2 * min(elapsed_s, 1)
    if hit.score < scene.confidence:
        reach = 0.5 * size + 0.04
    reach *= max(
        0.75 ** len(track.last_misses), 0.5
    )  # the longer it is gone, the likelier a stranger
    return float(distance / reach + 0.25 * abs(np.log(hit.size.prod() / last.size.prod())))

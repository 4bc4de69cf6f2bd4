"""Why a track ended: an exit, an occlusion, or nothing of the kind."""

import math
from typing import NamedTuple

import numpy as np

from headcam.mining.appearance import is_partly_in_view, locate, looks_much_the_same, whole_views
from headcam.mining.survey import Values
from headcam.mining.tracks import Scene, Track, own_velocity, travel
from headcam.schemas.labels import DIRECTIONS
from headcam.schemas.quality import DARK

IN_VIEW = "still in view, or soon back"
PARTLY_IN_VIEW = "still partly in view"
_AHEAD_S = 0.6  # how soon after its last sighting it must have left the frame
_MOVED = 0.045  # in frame heights
_TURN = 0.16
_MAX_STEP_S = 0.7


class Verdict(NamedTuple):
    kind: str
    direction: str | None
    motion: str
    """What moved: `object`, `head`, `both`, or for a thing that was covered, `none`."""
    reason: str | None
    """Why it is no event, or None if it is one."""
    trace: float = 0.0
    """The share of the later frames in which a part of it seems to show."""


def frames_after(track: Track, scene: Scene) -> range:
    """Those in which it has to be gone."""
    last = track.hits[-1]
    return range(last.frame + 1, scene.reel.at(last.time_s + scene.gone_s) + 1)


def judge(track: Track, others: list[Track], scene: Scene) -> Verdict:
    last, camera, hits = track.hits[-1], scene.survey.camera, track.within(1)
    ahead = scene.reel.at(last.time_s + _AHEAD_S)
    head_before = camera[last.frame] - camera[hits[0].frame]
    head_after = camera[ahead] - camera[last.frame]
    own_before = travel(hits[0], last) - head_before
    # The last step shows a thing that is snatched away; the last two are less noisy.
    velocities = (own_velocity(track.within(seconds), scene) for seconds in (0.2, 0.4))
    step = head_after + max(velocities, key=lambda v: np.hypot(*v)) * _AHEAD_S

    direction = _exit_direction(track, head_before + own_before + step, step, scene)
    head = (head_before + head_after) * scene.square
    own = (own_before + step - head_after) * scene.square
    if direction:
        share = np.hypot(*own) / (np.hypot(*own) + np.hypot(*head) + 1e-9)
        motion = "object" if share > 0.67 else "head" if share < 0.33 else "both"
        return Verdict("exit", direction, motion, *_doubt(track, others, scene))

    # A cover pushes in one side of the box. An object that moves takes both sides along.
    hits = track.within(2)
    sides = (last.box - hits[0].box - camera[last.frame] + camera[hits[0].frame]) * scene.square
    both_sides = np.where(sides[0] * sides[1] > 0, np.abs(sides).min(0), 0)
    if np.hypot(*both_sides) > _MOVED:
        heading = np.where(both_sides > 0, sides[np.abs(sides).argmax(0), (0, 1)], sides.mean(0))
        direction = _compass(heading)
    reason, trace = _doubt(track, others, scene)
    after = frames_after(track, scene)
    turn = np.hypot(*(head_after * scene.square))
    if not reason and (turn > _TURN or not scene.survey.clear[after.start : after.start + 2].any()):
        reason = "lost in a quick turn or in blur"
    # Nothing is known of a cover but that the place must now look different.
    if not reason and all(looks_much_the_same(track, f, scene) for f in (*after[1:2], after[-1])):
        reason = "nothing has covered it"
    return Verdict("occluded", direction, "object" if direction else "none", reason, trace)


def _exit_direction(track: Track, path: Values, step: Values, scene: Scene) -> str | None:
    """`path` is its way through the picture around the end, and `step` the part still to come."""
    last, whole = track.hits[-1], whole_views(track)[-1]
    outward = np.sign(path)
    at_edge = np.where(path > 0, last.cut_off[1], last.cut_off[0])
    leaving = at_edge & (np.abs(path) > np.minimum(0.25 * whole.size, 0.1))
    if (
        last.size.prod() > 0.7 * whole.size.prod() or last.cut_off.any()
    ):  # else it was being covered
        leaving |= (last.centre + step - 0.5) * outward > 0.5 - whole.size / 4 * (
            np.abs(step) > 0.1
        )
    if not leaving.any():
        return None
    # The edge that its centre reaches first, and the place along that edge.
    delays = np.where(leaving, (0.5 + outward / 2 - last.centre) / (path + 1e-9), np.inf)
    axis, other = int(delays.argmin()), 1 - int(delays.argmin())
    place = last.centre + path * min(delays[axis], 1)
    lengths = np.abs(path) * scene.square
    in_corner = (place[other] - 0.5) * outward[other] > 0.2 and lengths[other] > 0.4 * lengths[axis]
    outward[other] *= in_corner
    return _compass(outward)


def _compass(heading: Values) -> str:
    return DIRECTIONS[round(math.atan2(heading[0], -heading[1]) / (math.pi / 4)) % 8]


def _doubt(track: Track, others: list[Track], scene: Scene) -> tuple[str | None, float]:
    last, after = track.hits[-1], frames_after(track, scene)
    times = scene.reel.times[last.frame : after.stop]
    if track.is_small(scene):
        return "too small to follow", 0
    if times[-1] - last.time_s < scene.gone_s - 0.05 or np.diff(times).max() > _MAX_STEP_S:
        return "the recording ends or breaks off too soon after", 0
    if (scene.survey.brightness[after.start : after.stop] < DARK).mean() > 0.3:
        return "the picture goes dark", 0
    checked = {after[len(after) // 2], after[3 * len(after) // 4], after[-1]}
    # An object that is back by the end was not gone for long enough either.
    if any(locate(track, others, frame, scene) is not None for frame in checked):
        return IN_VIEW, 1
    trace = sum(is_partly_in_view(track, others, frame, scene) for frame in checked) / len(checked)
    return PARTLY_IN_VIEW if trace == 1 else None, trace

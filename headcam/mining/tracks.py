"""A track follows one instance of a class through a scene."""

from bisect import bisect
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np

from headcam.mining.survey import Survey, Values
from headcam.pipelines.footage import Reel

EDGE = 0.02
"""A box this near to the frame's edge is cut off by it."""
_LEAST_SIDE = 0.125  # in frame heights: 32 pixels of a stored frame
_STEADY_S, _STEADY_SHARE = 0.95, 0.5


@dataclass(frozen=True)
class Scene:
    """A video, and the rules for following things through it."""

    reel: Reel
    survey: Survey
    confidence: float
    gone_s: float

    @cached_property
    def searches(self) -> dict[object, "Values | None"]:
        """Searches by appearance repeat each time that tracks are linked anew."""
        return {}

    @cached_property
    def square(self) -> Values:
        """Turns shares of the width and height into lengths in frame heights."""
        return np.array([self.survey.aspect[0], 1.0])


class Hit(NamedTuple):
    frame: int
    time_s: float
    score: float
    """0 where the detector missed it and its pixels were found."""
    box: Values
    """[[left, top], [right, bottom]]."""

    @property
    def centre(self) -> Values:
        return np.asarray((self.box[0] + self.box[1]) / 2)

    @property
    def size(self) -> Values:
        return np.asarray(self.box[1] - self.box[0])

    @property
    def cut_off(self) -> Values:
        """For each of the box's four sides."""
        return np.array([self.box[0] <= EDGE, self.box[1] >= 1 - EDGE])


@dataclass(eq=False)
class Track:
    hits: list[Hit]
    misses: list[int] = field(default_factory=list)
    """The frames since the first hit in which the detector looked and did not find it."""

    @property
    def last_misses(self) -> list[int]:
        return self.misses[bisect(self.misses, self.hits[-1].frame) :]

    @property
    def carried_s(self) -> float:
        """For how long only its pixels have been followed."""
        detected = (hit for hit in reversed(self.hits) if hit.score)
        return self.hits[-1].time_s - next(detected, self.hits[0]).time_s

    def until(self, hits: int) -> "Track":
        """As it stood after that many hits and the misses that followed them."""
        return Track(self.hits[:hits], self.misses[: bisect(self.misses, self.hits[hits].frame)])

    def within(self, seconds: float) -> list[Hit]:
        """The hits of that last stretch, and at least two if there are."""
        count = 1
        while count < len(self.hits) and (
            count < 2 or self.hits[-1].time_s - self.hits[-count - 1].time_s <= seconds + 0.05
        ):
            count += 1
        return self.hits[-count:]

    def is_small(self, scene: Scene) -> bool:
        areas = [(hit.size * scene.square).prod() for hit in self.within(4)]
        return bool(np.median(areas) < _LEAST_SIDE**2)

    def is_steady(self, confidence: float) -> bool:
        hits = self.within(4)
        misses = sum(hits[0].frame < frame < hits[-1].frame for frame in self.misses)
        scores = [hit.score for hit in hits if hit.score]
        return (
            hits[-1].time_s - hits[0].time_s >= _STEADY_S
            and sum(score >= confidence for score in scores) >= max(2, 0.5 * len(scores))
            and len(hits) >= _STEADY_SHARE * (len(hits) + misses)
        )


def travel(earlier: Hit, later: Hit) -> Values:
    """How far it has moved in the picture. A side that the frame cuts off does not tell."""
    telling = ~(earlier.cut_off | later.cut_off)
    telling |= ~telling.any(0)
    return np.asarray(((later.box - earlier.box) * telling).sum(0) / telling.sum(0))


def own_velocity(hits: Sequence[Hit], scene: Scene) -> Values:
    """Against the scene, so without the head's share."""
    first, last = hits[0], hits[-1]
    head = scene.survey.camera[last.frame] - scene.survey.camera[first.frame]
    return np.asarray((travel(first, last) - head) / max(last.time_s - first.time_s, 1e-3))


def overlap(a: Values, b: Values) -> float:
    """The share of the smaller box that lies in the other."""
    shared = (np.minimum(a[1], b[1]) - np.maximum(a[0], b[0])).clip(0).prod()
    return float(shared / max(min((a[1] - a[0]).prod(), (b[1] - b[0]).prod()), 1e-9))

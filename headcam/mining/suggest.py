"""The poster's three labels for a clip, and a score to rank it by.

The thresholds and weights are rules of thumb. They are not fitted to anyone's labels.
"""

import math
from bisect import bisect
from typing import NamedTuple

import numpy as np

from headcam.mining.appearance import whole_views
from headcam.mining.judge import IN_VIEW
from headcam.mining.search import Ending
from headcam.mining.tracks import Scene
from headcam.schemas.labels import QUESTIONS

_SPEEDS = (0.02, 0.5, 1.0)  # of the camera, in frame heights a second


class Suggestion(NamedTuple):
    suggested_camera_stability: str
    suggested_occlusion_type: str
    suggested_scene_visibility: str
    score: float


def suggest(ending: Ending, frames: slice, scene: Scene) -> Suggestion:
    survey, verdict, views = scene.survey, ending.verdict, whole_views(ending.track)
    steps = np.diff(survey.camera[frames], axis=0) * scene.square
    speeds = np.hypot(*steps.T) / np.diff(scene.reel.times[frames])
    speed = float(np.sqrt((speeds**2).mean()))

    light = np.median(survey.brightness[frames])
    # The worst of these decides, each from 0 (hopeless) to 1 (as good as it gets).
    visibility = min(
        np.interp(light, (20, 95, 200, 250), (0, 1, 1, 0)),
        np.interp(np.quantile(survey.sharpness[frames], 0.25), (0.08, 0.4), (0, 1)),
        np.interp((views[-1].size * scene.square).prod() ** 0.5, (0.02, 0.2), (0, 1)),
    )
    occlusion = 2 if verdict.reason == IN_VIEW else int(verdict.trace > 0.5)

    hits = ending.track.within(4)
    sure = np.mean([hit.score >= scene.confidence for hit in hits])
    evidence = (
        2.5 * (visibility - 0.4)
        - 2.0 * max(speed - _SPEEDS[1], 0)
        - 3.0 * verdict.trace
        + 2.0 * (sure - 0.6)
        + 0.3 * (hits[-1].time_s - hits[0].time_s - 2)
        # A cover is only inferred. An exit, or a slide behind something, is seen.
        - 1.0 * (verdict.motion == "none")
    )
    return Suggestion(
        QUESTIONS["camera_stability"][bisect(_SPEEDS, speed)],
        QUESTIONS["occlusion_type"][occlusion],
        QUESTIONS["scene_visibility"][3 - bisect((0.2, 0.45, 0.85), visibility)],
        round(1 / (1 + math.exp(-evidence)), 4) * (verdict.reason is None),
    )

"""The spot stage: objects in a workspace's frames. The miner's stored detections serve again."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from headcam.jobs.progress import HOURS_OF_VIDEO
from headcam.jobs.runner import Runner
from headcam.jobs.stage import Failure, Stage, UnitError
from headcam.mining.detections import Detections
from headcam.mining.stages import load_detector_once
from headcam.mining.survey import surveyed
from headcam.models.detector import DetectorSpec
from headcam.pipelines.footage import Footage, damage_as
from headcam.schemas import versions
from headcam.schemas.videos import Problem
from headcam.storage.workspace import Workspace
from headcam.tasks.material import Origin, Thing
from headcam.tasks.things import Found, describe_things, load_things, save_things

_MOST_FRAMES = 50_000


@dataclass(frozen=True)
class Spot:
    workspace: Workspace
    spec: DetectorSpec
    words: tuple[str, ...]
    confidence: float | None
    every_s: int

    def path(self, footage: Footage) -> Path:
        rules = (versions.MINING, self.spec.fingerprint, self.words, self.confidence, self.every_s)
        name = footage.file_name(rules)
        return self.workspace.mining / "things" / f"{name}.parquet"

    def __call__(self, footage: Footage) -> None:
        detector, recording = self.spec.load(), footage.id
        rows: list[dict[str, Any]] = []
        sure, words = self.confidence or detector.confidence, () if detector.classes else self.words
        with damage_as(UnitError):
            reel, survey = surveyed(self.workspace, footage)
            clear = np.array(survey.each_second(reel.times), int)
            frames = clear[np.unique(reel.times[clear] // self.every_s, return_index=True)[1]]
            detections = Detections(self.workspace, footage, reel, self.spec, words, sure)
            for frame, seen in detections(frames.tolist()).items():
                seen = sorted(seen, key=lambda detection: -detection.score)
                found = [Found(each.name, each.box, each.score >= sure) for each in seen]
                image = Image.fromarray(reel.image(frame))
                rows += describe_things(image, found, recording, frame, reel.times[frame])
        detections.save()
        save_things(self.path(footage), rows)


def seconds_between_looks(videos: Sequence[Footage]) -> int:
    """A power of two, so that the frames of a larger workspace are among those of a smaller."""
    return 1 << int(sum(footage.hours for footage in videos) * 3600 // _MOST_FRAMES).bit_length()


def spot_things(
    spot: Spot,
    videos: Sequence[Footage],
    origins: dict[str, Origin],
    runner: Runner,
    problems: list[Problem],
) -> list[Thing]:
    missing = sorted((f for f in videos if not spot.path(f).exists()), key=lambda f: -f.hours)
    if missing:
        load_detector_once(spot.spec, (), runner)
    stage: Stage[Footage, None] = Stage(
        "spot",
        spot,
        HOURS_OF_VIDEO,
        amount=lambda footage: footage.hours,
        time_limit_s=lambda footage: 900 + 30 * 3600 * footage.hours,
        needs=spot.spec.needs,
    )
    to_do = sum(footage.hours for footage in missing)
    with runner.run(stage, missing, to_do, sum(f.hours for f in videos) - to_do) as outcomes:
        problems += [Problem(f.name, o.reason) for f, o in outcomes if isinstance(o, Failure)]
    return [thing for footage in videos for thing in load_things(spot.path(footage), origins)]

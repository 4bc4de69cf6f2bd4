"""Run the survey and verify stages on an engine, for the videos that lack them."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from headcam.jobs.progress import HOURS_OF_VIDEO
from headcam.jobs.runner import Runner
from headcam.jobs.stage import Failure, Stage, UnitError
from headcam.mining.survey import survey_path, surveyed
from headcam.mining.verify import Errand, Verify
from headcam.mining.words import normalise_name
from headcam.models.detector import DetectorSpec
from headcam.pipelines.footage import Footage, damage_as
from headcam.schemas.clips import Clip, Gap
from headcam.schemas.errors import HeadcamError, UsageError
from headcam.storage.clips import load_clips
from headcam.storage.workspace import Workspace


def _whole_gap(footage: Footage, failure: Failure) -> Gap:
    return Gap(footage.name, 0.0, footage.video.probe.duration_s, f"not mined: {failure.reason}")


def _survey_one(space: Workspace, footage: Footage) -> None:
    with damage_as(UnitError):
        surveyed(space, footage)


def survey_missing(
    space: Workspace, videos: list[Footage], runner: Runner, gaps: list[Gap]
) -> list[Footage]:
    """The videos whose frames can be read."""
    missing, failed = [f for f in videos if not survey_path(space, f).exists()], set()
    stage: Stage[Footage, None] = Stage(
        "survey",
        partial(_survey_one, space),
        HOURS_OF_VIDEO,
        lambda f: f.hours,
        lambda f: 120 + 3600 * f.hours,
    )
    to_do = sum(footage.hours for footage in missing)
    with runner.run(stage, missing, to_do, sum(f.hours for f in videos) - to_do) as outcomes:
        for footage, outcome in outcomes:
            if isinstance(outcome, Failure):
                gaps.append(_whole_gap(footage, outcome))
                failed.add(footage.fingerprint)
    return [footage for footage in videos if footage.fingerprint not in failed]


def _classes_of(spec: DetectorSpec) -> Sequence[str] | None:
    return spec.load().classes


def load_detector_once(spec: DetectorSpec, words: Sequence[str], runner: Runner) -> None:
    """One worker loads it first, so that weights are downloaded once and a mistake shows early."""
    spec.require_installed()
    stage = Stage("load", _classes_of, "detectors", lambda _: 1, lambda _: 3600, needs=spec.needs)
    with runner.run(stage, [spec], 1) as outcomes:
        ((_, classes),) = outcomes
    if isinstance(classes, Failure):
        raise HeadcamError(
            f"Cannot load the detector {spec.name}: {classes.reason}. Check --detector."
        )
    known = sorted(set(map(normalise_name, classes or ())))
    if classes and (unknown := [word for word in words if word not in known]):
        problem = f"{spec.name} cannot find: {', '.join(unknown)}."
        if len(unknown) == len(words):
            raise UsageError(
                f"{problem} Use an open-set detector, or choose from: {', '.join(known)}."
            )
        runner.say(problem)


def verify_missing(
    verify: Verify,
    errands: list[Errand],
    try_detector: Callable[[], None],
    runner: Runner,
    gaps: list[Gap],
) -> tuple[dict[str, list[Clip]], int]:
    """Each video's clips by its content id, and the number of the detector's calls."""
    found: dict[str, list[Clip]] = {}

    def collect(errand: Errand) -> bool:
        clips = [] if errand.proposals == [] else load_clips(verify.path(errand))
        if clips is not None:
            placing = errand.placing()
            found[placing["content_id"]] = [replace(clip, **placing) for clip in clips]
        return clips is not None

    missing = sorted((e for e in errands if not collect(e)), key=lambda e: -e.footage.hours)
    if missing:
        try_detector()
    stage: Stage[Errand, int] = Stage(
        "verify",
        verify,
        HOURS_OF_VIDEO,
        amount=lambda errand: errand.footage.hours,
        time_limit_s=lambda errand: 900 + 100 * 3600 * errand.footage.hours,
        needs=verify.spec.needs,
    )
    calls, to_do = 0, sum(map(stage.amount, missing))
    with runner.run(stage, missing, to_do, sum(map(stage.amount, errands)) - to_do) as outcomes:
        for errand, outcome in outcomes:
            if isinstance(outcome, Failure):
                gaps.append(_whole_gap(errand.footage, outcome))
            else:
                calls += outcome
                collect(errand)
    return dict(sorted(found.items())), calls

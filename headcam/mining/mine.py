"""The mining job: stored frames → survey → proposals → verified clips."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

from headcam.jobs.job import open_job
from headcam.jobs.local import visible_gpus
from headcam.jobs.progress import HOURS_OF_VIDEO
from headcam.jobs.runner import Runner
from headcam.jobs.stage import Failure, Needs, Stage, UnitError
from headcam.mining.ask import Asker, Gap
from headcam.mining.cutting import cut_missing
from headcam.mining.footage import Footage, damage_as, stored_footage
from headcam.mining.identity import with_ids
from headcam.mining.prompt_files import read_prompts
from headcam.mining.survey import survey_path, surveyed
from headcam.mining.verify import Errand, Verify
from headcam.mining.words import normalise_name, normalise_words, toddler_nouns
from headcam.models.detector import DetectorSpec
from headcam.models.llm import Llm, Usage
from headcam.schemas.clips import Clip
from headcam.schemas.errors import HeadcamError, UsageError
from headcam.schemas.mining import LlmSettings, MineSettings
from headcam.schemas.settings import EngineName, Location
from headcam.storage.clips import load_clips, read_clips, write_clips
from headcam.storage.csv_files import write_csv
from headcam.storage.workspace import Workspace
from headcam.video.cut import clip_rate


@dataclass(frozen=True)
class MineSummary:
    path: str
    videos: int
    hours: float
    candidates: int
    verified: int
    rejected: dict[str, int]
    """By reason."""
    detector_calls: int
    llm: Usage
    """Like `detector_calls`, of this run alone."""
    over_budget: bool
    problems: list[Gap]


@dataclass(frozen=True)
class MiningEstimate:
    videos: int
    hours: float
    requests: int
    tokens_in: int
    tokens_out: int
    cost: float | None
    """In dollars; None if the model's prices are unknown."""
    host: str | None


def mine(
    workspace: Location = "workspace",
    settings: MineSettings = MineSettings(),  # noqa: B008 - frozen
    llm: LlmSettings = LlmSettings(),  # noqa: B008 - frozen
    *,
    engine: EngineName | None = None,
    workers: int | None = None,
    progress: bool = True,
) -> MineSummary:
    """Bring `clips/candidates.parquet` up to date with the stored frames, doing what is missing."""
    space = Workspace.existing(workspace)
    asker = _asker(space, settings, llm) if settings.proposer == "llm" else None
    if asker:
        asker.llm.server.require_consent()
    on_gpu = settings.device == "cuda" or (settings.device == "auto" and bool(visible_gpus()))
    spec = DetectorSpec.named(
        settings.detector, settings.detector_size, "cuda" if on_gpu else "cpu"
    )
    chosen = settings.objects and normalise_words(settings.objects)
    verify = Verify(space, spec, chosen or toddler_nouns(), settings.confidence, settings.gone_s)
    needs = Needs(gpus=0.25 * on_gpu)  # tracking takes a core's time between the calls

    with open_job(space, "mine", [], engine, workers, progress) as runner:
        videos = stored_footage(space, settings.child)
        earlier, known = read_clips(space.candidates), read_clips(space.known_clips)
        try_detector = cache(partial(_try_detector, spec, chosen or (), needs, runner))
        errands = [Errand(footage, None) for footage in videos]
        gaps: list[Gap] = []
        if asker:
            asker.llm.store.load()
            readable = _survey(space, videos, runner, gaps)
            with damage_as(HeadcamError):
                if asker.estimate(readable).requests:
                    try_detector()  # before anything is paid for
                answers = asker.ask(readable, runner)
            gaps += answers.gaps
            errands = [
                Errand(footage, [p for p in proposals if not chosen or p.object in chosen])
                for footage in videos
                if (proposals := answers.proposals.get(footage.video.probe.content_id)) is not None
            ]
        found, calls = _verify(verify, errands, needs, try_detector, runner, gaps)

        clips = list(with_ids((c for each in found.values() for c in each), known))
        verified = [clip for clip in clips if clip.verified]
        write_clips(space.known_clips, {c.clip_id: c for c in (*known, *verified)}.values())
        table = [clip for clip in earlier if clip.content_id not in found] + clips
        write_clips(space.candidates, sorted(table, key=lambda clip: (-clip.score, clip.clip_id)))
        gaps += cut_missing(verified, videos, space.clip_videos, runner)
        write_csv(space.clips / "problems.csv", Gap._fields, sorted(gaps))

    over_budget = bool(asker and asker.llm.over_budget)
    if not found and not over_budget:
        raise HeadcamError(
            f"No video could be mined. {min(gaps).video}: {min(gaps).problem}. "
            f"See {space.clips / 'problems.csv'}."
        )
    return MineSummary(
        path=str(space.candidates),
        videos=len(found),
        hours=round(sum(f.hours for f in videos if f.video.probe.content_id in found), 6),
        candidates=len(clips),
        verified=len(verified),
        rejected=dict(Counter(clip.reason for clip in clips if clip.reason).most_common()),
        detector_calls=calls,
        llm=asker.llm.usage if asker else Usage(),
        over_budget=over_budget,
        problems=sorted(gaps),
    )


def estimate_mining(
    workspace: Location = "workspace",
    settings: MineSettings = MineSettings(),  # noqa: B008 - frozen
    llm: LlmSettings = LlmSettings(),  # noqa: B008 - frozen
    *,
    engine: EngineName | None = None,
    workers: int | None = None,
    progress: bool = True,
) -> MiningEstimate:
    """What `mine` would still have to ask of the LLM. No frame or caption is sent."""
    space, usage, cost, host = Workspace.existing(workspace), Usage(), None, None
    videos = stored_footage(space, settings.child)
    if settings.proposer == "llm":
        asker = _asker(space, settings, llm)
        server = asker.llm.server
        asker.llm.store.load()
        if not llm.model and not server.is_openai:  # it need not be running yet
            server.model = asker.llm.store.last_model
        with (
            open_job(space, "survey", [], engine, workers, progress) as runner,
            damage_as(HeadcamError),
        ):
            usage = asker.estimate(_survey(space, videos, runner, []))
        cost, host = server.prices and round(usage.cost, 6), server.host
    hours = round(sum(footage.hours for footage in videos), 6)
    tokens = (usage.tokens_in, usage.tokens_out)
    return MiningEstimate(len(videos), hours, usage.requests, *tokens, cost if host else 0.0, host)


def _asker(space: Workspace, settings: MineSettings, llm: LlmSettings) -> Asker:
    prompts = read_prompts(settings.prompts)
    return Asker(space, Llm(llm, space.replies), prompts, settings.frames_per_request)


def _whole_gap(footage: Footage, failure: Failure) -> Gap:
    return Gap(footage.name, 0.0, footage.video.probe.duration_s, f"not mined: {failure.reason}")


def _survey_one(space: Workspace, footage: Footage) -> None:
    with damage_as(UnitError):
        surveyed(space, footage)


def _survey(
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


def _try_detector(spec: DetectorSpec, words: Sequence[str], needs: Needs, runner: Runner) -> None:
    """One worker loads it first, so that weights are downloaded once and a mistake shows early."""
    spec.require_installed()
    stage = Stage("load", _classes_of, "detectors", lambda _: 1, lambda _: 3600, needs=needs)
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


def _verify(
    verify: Verify,
    errands: list[Errand],
    needs: Needs,
    try_detector: Callable[[], None],
    runner: Runner,
    gaps: list[Gap],
) -> tuple[dict[str, list[Clip]], int]:
    """Each video's clips by its content id, and the number of the detector's calls."""
    found: dict[str, list[Clip]] = {}

    def collect(errand: Errand) -> bool:
        clips = [] if errand.proposals == [] else load_clips(verify.path(errand))
        if clips is not None:
            found[errand.footage.video.probe.content_id] = [_placed(c, errand) for c in clips]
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
        needs=needs,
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


def _placed(clip: Clip, errand: Errand) -> Clip:
    """Stored events know nothing of their file's name, so that renaming it costs nothing."""
    recording, probe = errand.footage.video.recording, errand.footage.video.probe
    described: dict[str, Any] = {
        name: getattr(recording, name) for name in ("video", "turned", "subject", "age_days")
    }
    proposer = "tracks" if errand.proposals is None else "llm"
    return replace(
        clip, **described, content_id=probe.content_id, fps=clip_rate(probe), proposer=proposer
    )

"""The main job: videos → catalog → frames → shard set."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any, NamedTuple

from headcam.jobs.job import open_job
from headcam.jobs.runner import Runner
from headcam.pipelines.catalog import Selection, select_videos
from headcam.pipelines.estimate import estimate_bytes
from headcam.pipelines.extract import Extract, Extracted, extract_frames, plan_pieces
from headcam.pipelines.footage import Footage
from headcam.pipelines.orientation import check
from headcam.pipelines.orientation.features import Look
from headcam.pipelines.pack import Part, pack_shards
from headcam.pipelines.pack_images import pack_images
from headcam.pipelines.write_set import Packed, claim
from headcam.schemas.errors import HeadcamError, UsageError
from headcam.schemas.settings import (
    EngineName,
    FrameSettings,
    Location,
    Source,
    require_seed,
    require_set_name,
)
from headcam.schemas.videos import Problem, Video
from headcam.shards.staging import require_replaceable
from headcam.sources.find import find_recordings
from headcam.sources.images import find_images
from headcam.storage.catalog import Catalog
from headcam.storage.disk import require_room
from headcam.storage.folders import Folder, LocalFolder, folder_at
from headcam.storage.frame_store import DamagedUnitError, FrameStore, StoredPiece
from headcam.storage.orientations import read_decisions
from headcam.storage.workspace import Workspace

_MAX_REPAIRS = 5


@dataclass(frozen=True)
class ShardsSummary:
    name: str
    path: str
    videos: int
    hours: float
    frames: int
    shards: int
    size_bytes: int
    decoded_hours: float
    """Of video, in this run; the rest was already stored."""
    rebuilt: bool
    """False if the set was already up to date."""
    problems: list[Problem]
    notes: list[str]


def make_shards(
    source: Source,
    workspace: Location = "workspace",
    *,
    name: str | None = None,
    frames: FrameSettings = FrameSettings(),
    seed: int = 0,
    out: Location | None = None,
    engine: EngineName | None = None,
    workers: int | None = None,
    strict: bool = False,
    check_disk: bool = True,
    check_orientation: bool | None = None,
    progress: bool = True,
) -> ShardsSummary:
    """Bring the shard set `out/name` up to date with the videos, doing only what is missing.

    `name` defaults to the child, else the dataset, and `out` to `workspace/shards`. With
    `strict`, a file that cannot be read in full raises `HeadcamError`, and no set is written.
    By default, orientation is checked in all datasets but Kinetics and Ego4D, which come upright.
    """
    if name is None:
        name = source.child or source.dataset + (f"-{source.fraction:g}" if source.fraction else "")
    require_set_name(name)
    require_seed(seed)
    space = Workspace.at(workspace)
    target = folder_at(out or space.shards) / name
    settings = {"dataset": source.dataset, "child": source.child, **asdict(frames), "seed": seed}
    settings["hours"] = source.hours and float(source.hours)

    @contextmanager
    def job(inputs: Folder) -> Iterator[Runner]:
        with (
            open_job(space, f"shards-{name}", [inputs], engine, workers, progress) as runner,
            claim(target, runner) if out else nullcontext(),
        ):
            require_replaceable(target)
            yield runner

    order = _Order(source, space, target, frames, settings, job, strict, check_disk)
    if check_orientation is None:
        check_orientation = source.dataset in ("saycam", "folder")
    is_images = source.dataset == "images"
    made = _shard_images(order) if is_images else _shard_videos(order, check_orientation)
    return ShardsSummary(
        name=name,
        path=str(target),
        **made.packed.manifest.counts,
        decoded_hours=round(made.decoded_s / 3600, 6),
        rebuilt=made.packed.rebuilt,
        problems=sorted(made.problems),
        notes=made.notes,
    )


class _Order(NamedTuple):
    source: Source
    space: Workspace
    target: Folder
    frames: FrameSettings
    settings: dict[str, Any]
    job: Callable[[Folder], AbstractContextManager[Runner]]
    strict: bool
    check_disk: bool


class _Made(NamedTuple):
    packed: Packed
    problems: list[Problem]
    notes: list[str]
    decoded_s: float


def _shard_videos(order: _Order, check_orientation: bool) -> _Made:
    source, space, target, frames, settings, job, strict, check_disk = order
    listing = find_recordings(source, settings["seed"], space)
    with job(listing.folder) as runner:
        present = [*listing.videos, *(video for video, _ in listing.skipped)]
        catalog = Catalog(space, str(listing.folder), present if listing.is_whole_folder else None)
        oriented = partial(check.oriented, read_decisions(space))
        selection = select_videos(listing, source.hours, frames, oriented, catalog, runner)
        _enforce(strict, selection.bad, space)

        store = FrameStore(space)
        work, decoded_s = Extract(listing.folder, store, frames), 0.0
        if frames != FrameSettings():
            store.note_settings(frames)
        for _ in range(1 + _MAX_REPAIRS):
            stored, pieces = store.pieces(), plan_pieces(selection.videos, frames)
            new_bytes, shard_bytes = estimate_bytes(pieces, stored, frames)
            if new_bytes and check_disk:
                require_room({LocalFolder(str(space.frames)): new_bytes, target: shard_bytes})
            extracted = extract_frames(pieces, stored, work, runner)
            decoded_s += extracted.decoded_s
            bad = _record_problems(selection, extracted, catalog)
            _enforce(strict, bad, space)
            if not (parts := _parts(extracted)):
                raise HeadcamError(
                    f"No frame could be taken from the videos in {listing.folder}. "
                    f"{space.problems} gives the reason for each."
                )
            if check_orientation:
                check_orientation = False
                if _correct(selection, parts, order, runner, listing.notes):
                    continue
            try:
                packed = pack_shards(parts, store, target, settings, runner, check_disk)
                break
            except DamagedUnitError as error:
                runner.say(f"Decoding {len(error.args)} damaged unit(s) of {space.frames} again.")
                for unit in error.args:
                    store.discard(unit)
        else:
            raise HeadcamError(f"Files in {space.frames} keep getting damaged. Check that disk.")
    return _Made(packed, bad + selection.copies, listing.notes, decoded_s)


def _parts(extracted: Extracted) -> list[Part]:
    found: dict[str, tuple[Video, list[StoredPiece]]] = {}
    for video, piece in extracted.pieces:
        if piece.frames:
            found.setdefault(video.recording.video, (video, []))[1].append(piece)
    return [Part(*each) for each in found.values()]


def _correct(
    selection: Selection, parts: list[Part], order: _Order, runner: Runner, notes: list[str]
) -> bool:
    """Check the videos' orientation. True if some have to be decoded again, the other way up."""
    videos = [Footage("", part.video, tuple(part.pieces), order.frames.fps) for part in parts]
    checked = check.check_orientation(videos, Look(order.space), runner)
    if order.source.dataset == "saycam":
        notes += (
            f"Turned by 180° unchecked, as {why}: {count} video(s). About one SAYCam file in "
            "eleven is stored upright; `headcam orient` helps to find those."
            for why, count in (+checked.undecided).items()
        )
    if not (wrong := {each.recording: each for each in checked.decisions if each.corrected}):
        return False
    names = sorted(decision.video for decision in wrong.values())
    notes.append(
        f"Found to be stored the other way up from the rest, and corrected: {len(names)} "
        f"video(s), such as {names[0]}. `headcam orient` shows them."
    )
    selection.videos = [check.oriented(wrong, video) for video in selection.videos]
    store, stale = (
        FrameStore(order.space),
        {p.piece for f in videos if f.id in wrong for p in f.pieces},
    )
    for unit, pieces in store.units().items():
        if all(piece.piece in stale for piece in pieces):
            store.discard(unit)
    return True


def _shard_images(order: _Order) -> _Made:
    source, space, target, frames, settings, job, strict, check_disk = order
    if frames.recipe != "full":
        raise UsageError("--recipe goes with videos. Drop it.")
    folder = folder_at(source.videos)
    images, bad = find_images(folder, source.fraction, settings["seed"], space.root)
    settings = settings | {"fps": None, "fraction": source.fraction and float(source.fraction)}

    def record(problems: list[Problem]) -> None:
        bad.extend(problems)
        # Only bad images get a row. The slash keeps them apart from videos in the same folder.
        catalog = Catalog(space, f"{folder}/", [name for name, _ in bad])
        for name, problem in bad:
            catalog.put(Video.unknown(name, "images"), problem)
        catalog.save()
        _enforce(strict, bad, space)

    with job(folder) as runner:
        packed = pack_images(images, folder, frames, target, settings, runner, check_disk, record)
    return _Made(packed, bad, [], 0.0)


def _record_problems(selection: Selection, extracted: Extracted, catalog: Catalog) -> list[Problem]:
    """Every bad file, once. Damage at the end of a truncated file is no news."""
    problems = dict(selection.bad)
    for video, problem in extracted.problems:
        if not (problem.startswith("damaged") and problems.get(video, "").startswith("truncated")):
            problems[video] = problem
    for taken in selection.videos:
        catalog.put(taken, problems.get(taken.recording.video))
    catalog.save()
    return [Problem(*item) for item in problems.items()]


def _enforce(strict: bool, bad: list[Problem], workspace: Workspace) -> None:
    if strict and bad:
        raise HeadcamError(
            f"{len(bad)} file(s) cannot be read in full, and --strict is set. "
            f"{min(bad).video}: {min(bad).problem}. See {workspace.problems}."
        )

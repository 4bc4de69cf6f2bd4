"""The main job: videos → catalog → frames → shard set."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import asdict, dataclass
from pathlib import Path

from headcam.jobs.job import open_job
from headcam.jobs.runner import Runner
from headcam.pipelines.catalog import Selection, select_videos
from headcam.pipelines.estimate import estimate_bytes
from headcam.pipelines.extract import Extract, Extracted, extract_frames, plan_pieces
from headcam.pipelines.pack import pack_shards
from headcam.schemas.errors import HeadcamError
from headcam.schemas.settings import (
    EngineName,
    FrameSettings,
    Location,
    Source,
    require_seed,
    require_set_name,
)
from headcam.schemas.videos import Problem
from headcam.shards.staging import require_replaceable
from headcam.sources.find import find_recordings
from headcam.storage.catalog import Catalog
from headcam.storage.disk import require_room
from headcam.storage.folders import Folder, LocalFolder, folder_at
from headcam.storage.frame_store import DamagedUnitError, FrameStore
from headcam.storage.locks import locked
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
    frames: FrameSettings = FrameSettings(),  # noqa: B008 - frozen
    seed: int = 0,
    out: Location | None = None,
    engine: EngineName | None = None,
    workers: int | None = None,
    strict: bool = False,
    check_disk: bool = True,
    progress: bool = True,
) -> ShardsSummary:
    """Bring the shard set `out/name` up to date with the videos, doing only what is missing.

    `name` defaults to the child, else the dataset, and `out` to `workspace/shards`. With
    `strict`, a file that cannot be read in full raises `HeadcamError`, and no set is written.
    """
    name = name if name is not None else source.child or source.dataset
    require_set_name(name)
    require_seed(seed)
    space = Workspace.at(workspace)
    target = folder_at(out or space.shards) / name
    listing = find_recordings(source, seed, space.root)
    settings = {"dataset": source.dataset, "child": source.child, **asdict(frames), "seed": seed}
    settings["hours"] = source.hours and float(source.hours)

    with (
        open_job(space, f"shards-{name}", [listing.folder], engine, workers, progress) as runner,
        _claim(target, runner) if out else nullcontext(),
    ):
        require_replaceable(target)
        present = [*listing.videos, *(video for video, _ in listing.skipped)]
        catalog = Catalog(space, str(listing.folder), present if listing.is_whole_folder else None)
        selection = select_videos(listing, source.hours, frames, catalog, runner)
        _enforce(strict, selection.bad, space)

        store, pieces = FrameStore(space), plan_pieces(selection.videos, frames)
        work, decoded_s = Extract(listing.folder, store, frames), 0.0
        for _ in range(_MAX_REPAIRS):
            stored = store.pieces()
            new_bytes, shard_bytes = estimate_bytes(pieces, stored, frames)
            if new_bytes and check_disk:
                require_room({LocalFolder(str(space.frames)): new_bytes, target: shard_bytes})
            extracted = extract_frames(pieces, stored, work, runner)
            decoded_s += extracted.decoded_s
            bad = _record_problems(selection, extracted, catalog)
            _enforce(strict, bad, space)
            if not any(piece.frames for _, piece in extracted.pieces):
                raise HeadcamError(
                    f"No frame could be taken from the videos in {listing.folder}. "
                    f"{space.problems} gives the reason for each."
                )
            try:
                manifest, rebuilt = pack_shards(
                    extracted.pieces, store, target, settings, runner, check_disk
                )
                break
            except DamagedUnitError as error:
                runner.say(f"Decoding {len(error.args)} damaged unit(s) of {space.frames} again.")
                for unit in error.args:
                    store.discard(unit)
        else:
            raise HeadcamError(f"Files in {space.frames} keep getting damaged. Check that disk.")

    return ShardsSummary(
        name=name,
        path=str(target),
        **manifest.counts,
        decoded_hours=round(decoded_s / 3600, 6),
        rebuilt=rebuilt,
        problems=sorted(bad + selection.copies),
        notes=listing.notes,
    )


def _claim(target: Folder, runner: Runner) -> AbstractContextManager[None]:
    """Outside the workspace, runs in other workspaces may want the same set."""
    if not isinstance(target, LocalFolder):
        return nullcontext()
    lock = Path(target.parent.path, f".{target.name}.lock")
    return locked(lock, lambda: runner.say(f"Another run is writing {target}. Waiting for it."))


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

"""Free the disk of what can be made again.

Only kinds of file that are listed here are ever removed, so labels, model replies and anything
else in a workspace are safe without being named.
"""

from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from headcam.jobs.job import active_jobs
from headcam.schemas.errors import HeadcamError
from headcam.schemas.settings import Location
from headcam.schemas.videos import Video
from headcam.shards.manifest import MANIFEST, read_manifest
from headcam.shards.staging import require_replaceable
from headcam.storage.atomic import UNFINISHED
from headcam.storage.catalog import read_catalog
from headcam.storage.folders import LocalFolder, folder_at
from headcam.storage.frame_store import FrameStore
from headcam.storage.workspace import Workspace


@dataclass(frozen=True)
class Removal:
    what: str
    paths: list[Path]
    size_bytes: int


@dataclass
class CleanPlan:
    workspace: Workspace
    removals: list[Removal] = field(default_factory=list)
    kept: list[str] = field(default_factory=list)
    """What was spared because it could not be made again."""

    def add(self, what: str, paths: list[Path]) -> None:
        if paths:
            self.removals.append(Removal(what, paths, sum(map(_size_bytes, paths))))

    def carry_out(self) -> None:
        _require_idle(self.workspace)
        for removal in self.removals:
            for path in removal.paths:
                if path.is_dir():
                    (path / MANIFEST).unlink(missing_ok=True)  # never leave half a set
                LocalFolder(str(path)).remove()
        if any(removal.what != _LEFTOVERS for removal in self.removals):
            for job in self.workspace.jobs():
                self.workspace.job_tallies(job).unlink(missing_ok=True)


_LEFTOVERS = "unfinished files of stopped runs"


def plan_clean(workspace: Location = "workspace", shards: bool = False) -> CleanPlan:
    """Leftovers and stored frames, and shard sets if asked. Nothing is removed yet."""
    space = Workspace.existing(workspace)
    _require_idle(space)
    plan, store = CleanPlan(space), FrameStore(space)
    plan.add(_LEFTOVERS, [*space.unfinished_files(), *space.shards.glob(f".*{UNFINISHED}")])

    videos = [video for root, video, _ in read_catalog(space) if _is_at_hand(root, video)]
    at_hand = {video.probe.content_id for video in videos}
    only_copies = {p.unit for p in store.pieces().values() if p.content_id not in at_hand}
    plan.add("stored frames", [path for unit, path in store.files() if unit not in only_copies])
    if only_copies:
        plan.kept.append("stored frames whose videos are gone or changed")

    if shards:
        known = {video.id for video in videos}
        for path in sorted(manifest.parent for manifest in space.shards.glob(f"[!.]*/{MANIFEST}")):
            try:
                require_replaceable(folder := LocalFolder(str(path)))
                sources = {each["id"] for each in read_manifest(folder).recordings}
                if sources and sources <= known:
                    plan.add(f"shard set {path.name}", [path])
                else:
                    plan.kept.append(f"shard set {path.name}, whose videos are gone or changed")
            except HeadcamError as error:
                plan.kept.append(f"shard set {path.name}: {error}")
    return plan


def _require_idle(workspace: Workspace) -> None:
    if active := active_jobs(workspace):
        raise HeadcamError(f"{active[0]} is running in {workspace.root}. Clean once it has ended.")


def _is_at_hand(root: str, video: Video) -> bool:
    with suppress(OSError, HeadcamError):
        return folder_at(root).state(video.recording.video).stamp == video.probe.stamp
    return False


def _size_bytes(path: Path) -> int:
    return sum(map(_size_bytes, path.iterdir())) if path.is_dir() else path.lstat().st_size

"""`headcam purge`: find what a list names, and then remove it everywhere."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from headcam.jobs.job import active_jobs, open_job
from headcam.purge.frames import purge_frames
from headcam.purge.records import purge_clips, purge_derived
from headcam.purge.sets import purge_set, videos_in
from headcam.schemas.errors import HeadcamError
from headcam.schemas.settings import Location
from headcam.schemas.videos import ID_DIGITS, Interval, Probe, Recording, Video
from headcam.shards.manifest import MANIFEST
from headcam.sources.exclusions import Finder, read_exclusions, unknown
from headcam.storage.catalog import apply_withdrawals, read_catalog
from headcam.storage.clips import read_clips
from headcam.storage.folders import Folder, folder_at
from headcam.storage.frame_store import FrameStore
from headcam.storage.withdrawals import WHOLE, Withdrawals, key_of, own_keys
from headcam.storage.workspace import Workspace


@dataclass(frozen=True)
class Purged:
    frames: int
    samples: dict[str, int]
    """Of each shard set that had any."""
    clips: int
    items: int
    """Of benchmarks."""


@dataclass
class PurgePlan:
    workspace: Workspace
    sets: list[Folder]
    videos: dict[str, list[Interval]] = field(default_factory=dict)
    """What goes of each. A span without end from 0 is the whole."""
    strays: int = 0
    """Stored frames of videos that have left the catalog. Nothing says whose, so they go too."""
    keys: dict[str, set[Interval]] = field(default_factory=dict, repr=False)

    def carry_out(self, workers: int | None = None, progress: bool = True) -> Purged:
        """Every step follows from the list of withdrawals, so a stopped purge can be run again."""
        space = self.workspace
        with open_job(space, "purge", [], "local", workers, progress) as runner:
            if others := [job for job in active_jobs(space) if job != "purge"]:
                raise HeadcamError(f"{others[0]} is running in {space.root}. Purge once it ends.")
            (withdrawals := Withdrawals(space)).add(self.keys)
            barred = {key: sorted(spans) for key, spans in withdrawals.spans.items()}
            named = {key: barred[key] for key in self.keys}
            samples = {str(each): purge_set(each, barred, runner) for each in self.sets}
            frames, clips = purge_frames(space, withdrawals), purge_clips(space, withdrawals)
            items = purge_derived(space, named, withdrawals)
            apply_withdrawals(space)
        return Purged(frames, {name: n for name, n in samples.items() if n}, clips, items)


def plan_purge(
    workspace: Location,
    file: Location,
    *,
    shards: Sequence[Location] = (),
    ignore_unknown: bool = False,
) -> PurgePlan:
    """Nothing is removed yet. `shards` are sets outside the workspace to purge as well."""
    space, exclusions = Workspace.existing(workspace), read_exclusions(file)
    own = (path.parent for path in sorted(space.shards.glob(f"[!.]*/{MANIFEST}")))
    plan, catalog = PurgePlan(space, list(map(folder_at, (*own, *shards)))), read_catalog(space)
    if not catalog and not Withdrawals(space).spans:
        raise HeadcamError(f"{space.catalog} is missing or damaged. Run `headcam shards` first.")
    videos = [video for _, video, _ in catalog]
    listed = {video.id for video in videos}
    finder = Finder([*videos, *(v for v in _traces(plan, listed) if v.id not in listed)])
    before = Withdrawals(space).spans
    for exclusion in exclusions:
        found, name = finder.find(exclusion), key_of("name", exclusion.name)
        if not (found or ignore_unknown or name in before):
            raise unknown(exclusion)
        keys = [name] * bool(found) + [key_of("subject", exclusion.name)] * finder.is_subject(
            exclusion.name
        )
        for video in found:
            keys += own_keys(video)
            spans = plan.videos.setdefault(video.recording.video, [])
            spans[:] = (
                [WHOLE] if WHOLE in (exclusion.span, *spans) else sorted({*spans, exclusion.span})
            )
        for key in keys:
            plan.keys.setdefault(key, set()).add(exclusion.span)
    pieces = (piece for each in FrameStore(space).units().values() for piece in each)
    plan.strays = sum(
        piece.frames for piece in pieces if piece.content_id[:ID_DIGITS] not in listed
    )
    return plan


def _traces(plan: PurgePlan, listed: set[str]) -> Iterator[Video]:
    """A video that was deleted leaves the catalog, and may still be in sets and clips."""
    for folder in plan.sets:
        yield from videos_in(folder, unless_within=listed)
    for table in (plan.workspace.known_clips, plan.workspace.candidates):
        clips = read_clips(table, tracks=False)
        for name, subject, content_id in {(c.video, c.subject, c.content_id) for c in clips}:
            yield Video(Recording(name, "folder", name, subject), Probe("", content_id))

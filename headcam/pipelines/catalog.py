"""The catalog stage: probe what is new or changed, drop copies, and stop at `--hours`."""

import math
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial

from headcam.jobs.runner import Runner
from headcam.jobs.stage import Failure, Stage
from headcam.jobs.tally import Tally
from headcam.pipelines.probe_files import File, probe_files, unreadable
from headcam.schemas.settings import FrameSettings
from headcam.schemas.videos import Probe, Problem, Recording, Video
from headcam.sources.listing import Listing
from headcam.storage.catalog import Catalog

_UNIT_BYTES = 256 << 20
_UNIT_FILES = 64
_SAVE_EVERY_S = 10
_SLOWEST_BYTES_PER_S = 1 << 20


@dataclass
class Selection:
    videos: list[Video] = field(default_factory=list)
    """To be decoded."""
    bad: list[Problem] = field(default_factory=list)
    """Unreadable, or only partly readable."""
    copies: list[Problem] = field(default_factory=list)


def select_videos(
    listing: Listing,
    hours: float | None,
    settings: FrameSettings,
    oriented: Callable[[Video], Video],
    catalog: Catalog,
    runner: Runner,
) -> Selection:
    """Take recordings in the listing's order. Those after the last one needed are not opened."""
    by_identity: dict[str, list[Recording]] = {}
    for recording in listing.recordings:
        by_identity.setdefault(recording.identity, []).append(recording)
    groups = list(by_identity.values())
    prober, selection = (
        _Prober(listing, oriented, catalog, runner),
        Selection(bad=list(listing.skipped)),
    )
    taken: dict[str, Video] = {}
    taken_s, wanted_s = 0.0, math.inf if hours is None else hours * 3600
    for place, group in enumerate(groups):
        if taken_s >= wanted_s - 1e-6:
            break
        if not all(map(prober.knows, group)):
            # Guess how many more are needed from the mean length so far.
            ahead = (wanted_s - taken_s) * place / taken_s if taken_s else max(place, 2)
            stop = None if hours is None else place + math.ceil(ahead)
            prober.probe(recording for later in groups[place:stop] for recording in later)
        copies = sorted(filter(None, map(prober.video, group)), key=partial(_preference, settings))
        for video in copies:
            probe, name = video.probe, video.recording.video
            original = taken.get(probe.content_id) or copies[0]
            if probe.spans and original is video:
                taken[probe.content_id] = video
                selection.videos.append(video)
                taken_s += video.usable_s
            if probe.defect:
                selection.bad.append(Problem(name, probe.defect))
            elif original is not video:
                copy_of = f"duplicate of {original.recording.video}, which was taken instead"
                selection.copies.append(Problem(name, copy_of))
    if hours is not None and taken_s < wanted_s - 1e-6:
        listing.notes.append(f"Only {taken_s / 3600:.3g} of the {hours:g} hours are there.")
    prober.finish(selection)
    selection.videos.sort(key=lambda video: video.recording.video)
    return selection


def _preference(settings: FrameSettings, video: Video) -> tuple[object, ...]:
    """Among downloads of one recording: whole, long, large enough, and then cheap to decode."""
    probe = video.probe
    short_side = min(probe.width, probe.height)
    return (
        not probe.spans,
        -round(probe.duration_s),
        probe.defect is not None,
        -min(short_side, settings.short_side),
        short_side,
    )


class _Prober:
    def __init__(
        self, listing: Listing, oriented: Callable[[Video], Video], catalog: Catalog, runner: Runner
    ) -> None:
        self._oriented = oriented
        self._listing, self._catalog, self._runner = listing, catalog, runner
        self._probes: dict[str, Probe] = {}
        self._sizes: dict[str, int] = {}
        self._used: list[Video] = []
        self._purged: set[str] = set()
        self._stage: Stage[list[File], list[Probe]] = Stage(
            "catalog",
            partial(probe_files, listing.folder),
            measure="files",
            amount=len,
            time_limit_s=lambda unit: 120 + sum(f.size for f in unit) / _SLOWEST_BYTES_PER_S,
            split=lambda unit: [[file] for file in unit],
        )

    def knows(self, recording: Recording) -> bool:
        name = recording.video
        if name not in self._probes and name not in self._sizes:
            try:
                self._sizes[name], stamp = self._listing.folder.state(name)
            except OSError as error:
                self._probes[name] = unreadable(error)
                return True
            entry = self._catalog.get(name)
            if entry and entry.video.probe.stamp == stamp:
                self._probes[name] = entry.video.probe
        return name in self._probes

    def video(self, recording: Recording) -> Video | None:
        """None if its bytes were purged, under whatever name."""
        video = self._catalog.withdrawals.applied(Video(recording, self._probes[recording.video]))
        if video:
            self._used.append(self._oriented(video))
            return self._used[-1]
        self._purged.add(recording.video)
        return None

    def probe(self, recordings: Iterable[Recording]) -> None:
        new = {r.video: r for r in recordings if not self.knows(r)}
        units = _units([File(name, self._sizes[name]) for name in new])
        save_at = time.monotonic() + _SAVE_EVERY_S
        with self._runner.run(self._stage, units, len(new), len(self._probes)) as outcomes:
            for unit, outcome in outcomes:
                if isinstance(outcome, Failure):
                    defect = f"{outcome.reason} while reading it; the next run tries again"
                    outcome = [Probe("", defect=defect)]
                for file, probe in zip(unit, outcome, strict=True):
                    self._probes[file.name] = probe
                    self._catalog.put(Video(new[file.name], probe), probe.defect)
                if (began_at := time.monotonic()) > save_at:
                    self._catalog.save()
                    save_at = began_at + max(_SAVE_EVERY_S, 20 * (time.monotonic() - began_at))

    def finish(self, selection: Selection) -> None:
        """Store what was learnt. Problems found in decoding stand until it is done again."""
        problems = dict((*selection.bad, *selection.copies))
        for video in self._used:
            name, entry = video.recording.video, self._catalog.get(video.recording.video)
            unchanged = entry and entry.video.probe == video.probe
            self._catalog.put(
                video, problems.get(name, entry.problem if entry and unchanged else None)
            )
        dataset = self._listing.recordings[0].dataset
        for name, problem in self._listing.skipped:
            self._catalog.put(Video.unknown(name, dataset), problem)
        self._catalog.save()
        self._listing.leave_out(self._purged, "purged from this workspace")
        failed = sum(not video.probe.spans for video in self._used)
        self._runner.record(Tally("catalog", "files", len(self._used) - failed, failed))


def _units(files: list[File]) -> list[list[File]]:
    most_files = min(_UNIT_FILES, -(-len(files) // 64))
    units: list[list[File]] = []
    for file in sorted(files, key=lambda file: -file.size):
        if (
            units
            and len(units[-1]) < most_files
            and units[-1][0].size * len(units[-1]) < _UNIT_BYTES
        ):
            units[-1].append(file)
        else:
            units.append([file])
    return units

"""`catalog.parquet`, one row for each video file, and `problems.csv`, which is a view of it."""

import os
from collections.abc import Collection, Iterable
from dataclasses import fields
from types import SimpleNamespace
from typing import NamedTuple

import pyarrow as pa

from headcam.schemas import versions
from headcam.schemas.videos import Probe, Problem, Recording, Video
from headcam.storage.atomic import write_if_changed
from headcam.storage.csv_files import write_csv
from headcam.storage.locks import locked
from headcam.storage.tables import arrow_type, load_table, records, records_bytes, versioned_schema
from headcam.storage.withdrawals import Withdrawals
from headcam.storage.workspace import Workspace

SCHEMA = versioned_schema(
    versions.CATALOG,
    root=pa.string(),
    **{f.name: arrow_type(f.type) for f in (*fields(Recording), *fields(Probe))},
    problem=pa.string(),
)


class Entry(NamedTuple):
    root: str
    video: Video
    problem: str | None


class Catalog:
    """The rows for one folder of videos. Other runs may change other rows meanwhile."""

    def __init__(self, workspace: Workspace, root: str, present: Collection[str] | None) -> None:
        """`present` is every video that the folder holds now, if that is known."""
        self._workspace, self._root = workspace, root
        self.withdrawals = Withdrawals(workspace)
        own = (entry for entry in read_catalog(workspace) if entry.root == root)
        self._entries = {entry.video.recording.video: entry for entry in own}
        self._present = set(self._entries if present is None else present)
        self._changed: set[str] = set()
        self._needs_saving = not workspace.problems.exists() or any(
            video not in self._present for video in self._entries
        )

    def get(self, video: str) -> Entry | None:
        return self._entries.get(video)

    def put(self, video: Video, problem: str | None) -> None:
        name, entry = video.recording.video, Entry(self._root, video, problem)
        if self._entries.get(name) != entry and self.withdrawals.applied(video):
            self._entries[name] = entry
            self._present.add(name)
            self._changed.add(name)
            self._needs_saving = True

    def save(self) -> None:
        if not self._needs_saving:
            return
        workspace = self._workspace
        with locked(workspace.bookkeeping / "catalog.lock"):
            kept = filter(self._keeps, read_catalog(workspace))
            _write(workspace, [*kept, *(self._entries[name] for name in self._changed)])
        self._changed.clear()
        self._needs_saving = False

    def _keeps(self, entry: Entry) -> bool:
        video, root = entry.video.recording.video, entry.root
        if root == self._root:
            return video in self._present and video not in self._changed
        moved_here = video in self._present and "://" not in root and not os.path.exists(root)
        return not moved_here


def read_catalog(workspace: Workspace) -> list[Entry]:
    """Of copies, the one that was taken comes first.

    A damaged catalog counts as empty: probing the videos brings it back.
    """
    if (table := load_table(workspace.catalog, SCHEMA)) is None:
        return []
    videos = map(Video, records(table, Recording), records(table, Probe))
    entries = map(Entry, table["root"].to_pylist(), videos, table["problem"].to_pylist())
    return sorted(entries, key=lambda entry: entry.problem is not None)


def read_videos(workspace: Workspace) -> list[tuple[str, Video]]:
    """Those that can be read and are not withdrawn, even if a purge was stopped halfway."""
    return [(root, video) for root, video, _ in _not_withdrawn(workspace) if video.probe.spans]


def apply_withdrawals(workspace: Workspace) -> None:
    with locked(workspace.bookkeeping / "catalog.lock"):
        _write(workspace, _not_withdrawn(workspace))


def problems_in(entries: Iterable[Entry]) -> list[Problem]:
    return [Problem(e.video.recording.video, e.problem) for e in entries if e.problem]


def _not_withdrawn(workspace: Workspace) -> list[Entry]:
    withdrawals = Withdrawals(workspace)
    return [
        Entry(root, video, problem)
        for root, whole, problem in read_catalog(workspace)
        if (video := withdrawals.applied(whole))
    ]


def _write(workspace: Workspace, entries: list[Entry]) -> None:
    entries.sort(key=lambda entry: (entry.video.recording.video, entry.root))
    write_csv(workspace.problems, Problem._fields, problems_in(entries))
    rows = [
        SimpleNamespace(root=root, problem=problem, **vars(video.recording), **vars(video.probe))
        for root, video, problem in entries
    ]
    write_if_changed(workspace.catalog, records_bytes(rows, SCHEMA))

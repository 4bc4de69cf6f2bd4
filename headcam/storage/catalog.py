"""`catalog.parquet`, one row for each video file, and `problems.csv`, which is a view of it."""

import os
from collections.abc import Collection
from dataclasses import fields
from typing import Any, NamedTuple

import pyarrow as pa

from headcam.schemas import versions
from headcam.schemas.videos import Interval, Probe, Recording, Span, Video
from headcam.storage.atomic import write_if_changed
from headcam.storage.csv_files import write_csv
from headcam.storage.locks import locked
from headcam.storage.tables import arrow_type, load_table, table_bytes, versioned_schema
from headcam.storage.withdrawals import Withdrawals
from headcam.storage.workspace import Workspace

SCHEMA = versioned_schema(
    versions.CATALOG,
    root=pa.string(),
    **{f.name: arrow_type(f.type) for f in (*fields(Recording), *fields(Probe))},
    problem=pa.string(),
)


class Entry(NamedTuple):
    video: Video
    problem: str | None


class Catalog:
    """The rows for one folder of videos. Other runs may change other rows meanwhile."""

    def __init__(self, workspace: Workspace, root: str, present: Collection[str] | None) -> None:
        """`present` is every video that the folder holds now, if that is known."""
        self._workspace, self._root = workspace, root
        self.withdrawals = Withdrawals(workspace)
        rows = [row for row in read_rows(workspace) if row["root"] == root]
        self._entries = {row["video"]: _entry(row) for row in rows}
        self._present = set(self._entries if present is None else present)
        self._changed: set[str] = set()
        self._needs_saving = not workspace.problems.exists() or any(
            video not in self._present for video in self._entries
        )

    def get(self, video: str) -> Entry | None:
        return self._entries.get(video)

    def put(self, video: Video, problem: str | None) -> None:
        name, entry = video.recording.video, Entry(video, problem)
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
            rows = [row for row in read_rows(workspace) if self._keeps(row)]
            rows += [_row(self._root, self._entries[name]) for name in self._changed]
            _write(workspace, rows)
        self._changed.clear()
        self._needs_saving = False

    def _keeps(self, row: dict[str, Any]) -> bool:
        video, root = row["video"], row["root"]
        if root == self._root:
            return video in self._present and video not in self._changed
        moved_here = video in self._present and "://" not in root and not os.path.exists(root)
        return not moved_here


def read_rows(workspace: Workspace) -> list[dict[str, Any]]:
    """A damaged catalog counts as empty: probing the videos brings it back."""
    table = load_table(workspace.catalog, SCHEMA)
    return [] if table is None else list(table.to_pylist())


def read_catalog(workspace: Workspace) -> list[tuple[str, Video]]:
    """Each file with its folder. Of copies, the one that was taken comes first."""
    rows = sorted(read_rows(workspace), key=lambda row: row["problem"] is not None)
    return [(row["root"], _entry(row).video) for row in rows]


def read_videos(workspace: Workspace) -> list[tuple[str, Video]]:
    """Those that can be read and are not withdrawn, even if a purge was stopped halfway."""
    withdrawals = Withdrawals(workspace)
    videos = ((root, withdrawals.applied(video)) for root, video in read_catalog(workspace))
    return [(root, video) for root, video in videos if video and video.probe.spans]


def apply_withdrawals(workspace: Workspace) -> None:
    withdrawals = Withdrawals(workspace)
    with locked(workspace.bookkeeping / "catalog.lock"):
        entries = [(row["root"], _entry(row)) for row in read_rows(workspace)]
        rows = [
            _row(root, Entry(video, problem))
            for root, (before, problem) in entries
            if (video := withdrawals.applied(before))
        ]
        _write(workspace, rows)


def _write(workspace: Workspace, rows: list[dict[str, Any]]) -> None:
    rows.sort(key=lambda row: (row["video"], row["root"]))
    problems = [(row["video"], row["problem"]) for row in rows if row["problem"]]
    write_csv(workspace.problems, ["video", "problem"], problems)
    write_if_changed(workspace.catalog, table_bytes(pa.Table.from_pylist(rows, SCHEMA)))


def _row(root: str, entry: Entry) -> dict[str, Any]:
    video = entry.video
    row = {"root": root, **vars(video.recording), **vars(video.probe), "problem": entry.problem}
    row["redacted"] = [interval._asdict() for interval in video.recording.redacted]
    row["spans"] = [span._asdict() for span in video.probe.spans]
    return row


def _entry(row: dict[str, Any]) -> Entry:
    row["redacted"] = tuple(Interval(**interval) for interval in row["redacted"])
    row["spans"] = tuple(Span(**span) for span in row["spans"])
    recording = Recording(**{field.name: row[field.name] for field in fields(Recording)})
    probe = Probe(**{field.name: row[field.name] for field in fields(Probe)})
    return Entry(Video(recording, probe), row["problem"])

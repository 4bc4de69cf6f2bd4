"""Purge clips, labels, benchmarks, and all that was worked out from the frames."""

import json
from pathlib import Path

from headcam.annotation.export import withdraw_from_export
from headcam.annotation.store import forget_labels, read_labels
from headcam.annotation.voting import private_clips
from headcam.models.reply_store import ReplyStore
from headcam.schemas.clips import Clip
from headcam.sources.listing import stem
from headcam.sources.spreadsheet import read_sheet
from headcam.storage.atomic import UNFINISHED, write_if_changed
from headcam.storage.catalog import read_catalog
from headcam.storage.clips import read_clips, write_clips
from headcam.storage.csv_files import write_csv
from headcam.storage.folders import LocalFolder
from headcam.storage.orientations import record_decisions
from headcam.storage.withdrawals import WHOLE, Withdrawals, key_of
from headcam.storage.workspace import Workspace
from headcam.task_sets.task_set import TaskSet
from headcam.task_sets.withdraw import Barred, withdraw


def purge_clips(space: Workspace, withdrawals: Withdrawals) -> int:
    def spans(clip: Clip) -> set[tuple[float, float]]:
        return set(withdrawals.spans.get(clip.recording, ()))

    tables = {path: read_clips(path) for path in (space.candidates, space.known_clips)}
    clips = [clip for each in tables.values() for clip in each]
    gone = {c.clip_id for c in clips if any(a <= c.end_s and c.start_s <= b for a, b in spans(c))}
    # A private flag also guards the frames around its clip, and so outlasts a purged span.
    guards = private_clips(read_labels(space)) & {c.clip_id for c in clips if WHOLE not in spans(c)}
    withdrawals.add({key_of("clip", clip_id): [WHOLE] for clip_id in gone})
    for clip_id in gone:
        (space.clip_videos / f"{clip_id}.mp4").unlink(missing_ok=True)
    withdraw_from_export(space, gone)
    forget_labels(space, gone - guards)
    for path, each in tables.items():
        kept = guards if path == space.known_clips else set()
        if each:
            write_clips(path, [c for c in each if c.clip_id not in gone or c.clip_id in kept])
    return len(gone)


def purge_derived(space: Workspace, named: Barred, withdrawals: Withdrawals) -> int:
    """The number of benchmark items that went. Caches go whole, also for a span."""
    for folder in (*space.mining.glob("*/"), *space.bookkeeping.glob("*/")):
        for path in folder.glob("*-*"):
            if path.name.partition("-")[0] in named:
                path.unlink()
    ReplyStore(space.replies).forget(tuple(named))
    record_decisions(space, [], forget=(key for key, spans in named.items() if WHOLE in spans))
    gone = {v.recording.video for _, v, _ in read_catalog(space) if not withdrawals.applied(v)}
    for table in (space.clips / "problems.csv", space.orientation_table):
        _drop_rows(table, gone)
    unfinished = (
        p for f in (space.shards, space.tasks, space.labels) for p in f.glob(f".*{UNFINISHED}")
    )
    for path in (space.report, space.orientation_page, *unfinished, *space.unfinished_files()):
        LocalFolder(str(path)).remove()
    # Nothing says whose frames a VQGAN's log shows. Its numbers stay in metrics.jsonl.
    for picture in space.root.glob("runs/*/reconstructions.png"):
        LocalFolder(str(picture.with_name("tensorboard"))).remove()
        picture.unlink()
    items = withdraw(space, {key: sorted(spans) for key, spans in withdrawals.spans.items()})
    for tasks in TaskSet.all_in(space):
        _drop_answers(space, tasks)
    return items


def _drop_rows(table: Path, videos: set[str]) -> None:
    if table.exists():
        names = {form.lower() for video in videos for form in (video, stem(video))}
        columns, rows = read_sheet(table, "video")
        every = [[row[column] for column in columns] for row in rows]
        kept = [
            x for x in every if x[columns.index("video")].removeprefix("./").lower() not in names
        ]
        if kept != every:
            write_csv(table, columns, kept)


def _drop_answers(space: Workspace, tasks: TaskSet) -> None:
    """A model may have described what it saw."""
    paths = list((space.scores / tasks.folder.name).glob("answers/*.jsonl"))
    splits = ((form, split) for form, each in tasks.manifest["items"].items() for split in each)
    asked = paths and {q["id"] for at in splits for x in tasks.items(*at) for q in x["questions"]}
    for path in paths:
        lines = path.read_bytes().splitlines(keepends=True)
        write_if_changed(path, b"".join(x for x in lines if json.loads(x)["id"] in asked))

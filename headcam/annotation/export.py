"""`labels/usable/`: the usable set, with nothing in it that names or dates a recording."""

import json
from collections import Counter
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa

from headcam.annotation.store import read_labels
from headcam.annotation.voting import Ruling, rulings
from headcam.schemas import versions
from headcam.schemas.clips import Clip
from headcam.schemas.errors import HeadcamError
from headcam.schemas.labels import QUESTIONS, UsableRule
from headcam.schemas.settings import Location
from headcam.shards.manifest import shard_name
from headcam.shards.tar import END_OF_ARCHIVE, encode_record
from headcam.storage.atomic import UNFINISHED, atomic_file, write_if_changed
from headcam.storage.clips import cut_clip_ids, read_clips
from headcam.storage.csv_files import write_csv
from headcam.storage.folders import LocalFolder
from headcam.storage.locks import locked
from headcam.storage.tables import table_bytes, versioned_schema
from headcam.storage.workspace import Workspace

SCHEMA = versioned_schema(
    versions.LABELS,
    **dict.fromkeys(("clip_id", "recording", "subject"), pa.string()),
    age_days=pa.int64(),
    **dict.fromkeys(("object", "kind", "direction", *QUESTIONS), pa.string()),
    duration_s=pa.float64(),
    event_s=pa.float64(),
    **dict.fromkeys(("fps", "votes"), pa.int64()),
    shard=pa.string(),
)
_CLIPS_IN_A_SHARD = 500
_RULE = "rule.json"


@dataclass(frozen=True)
class ExportSummary:
    path: str
    clips: int
    missing: list[str]
    """Usable clips that the workspace has no MP4 of."""


def export_usable(
    workspace: Location = "workspace", rule: UsableRule = UsableRule()
) -> ExportSummary:
    """Write the usable clips as Parquet, CSV and WebDataset, with a card, over the last export."""
    space = Workspace.existing(workspace)
    with locked(space.bookkeeping / "export.lock"):
        if not (labels := read_labels(space)):
            raise HeadcamError(f"{space.root} has no labels. Run `headcam label pull` first.")
        ruled = rulings(labels)
        known = {clip.clip_id: clip for clip in read_clips(space.known_clips, tracks=False)}
        at_hand = known.keys() & cut_clip_ids(space.clip_videos)
        usable = [ruling for ruling in ruled if ruling.is_usable(rule)]
        rows = [_row(r, known[r.clip_id]) for r in usable if r.clip_id in at_hand]

        folder = space.labels / f".usable{UNFINISHED}"
        LocalFolder(str(folder)).remove()
        for number, start in enumerate(range(0, len(rows), _CLIPS_IN_A_SHARD)):
            part = rows[start : start + _CLIPS_IN_A_SHARD]
            _write_shard(folder / shard_name("usable", number), part, space.clip_videos)
        write_if_changed(folder / "usable.parquet", table_bytes(pa.Table.from_pylist(rows, SCHEMA)))
        write_csv(folder / "usable.csv", SCHEMA.names, (list(row.values()) for row in rows))
        write_if_changed(folder / "README.md", _card(rows, len(ruled), rule).encode())
        write_if_changed(folder / _RULE, json.dumps(asdict(rule), indent=1).encode())
        LocalFolder(str(folder)).move_over(LocalFolder(str(space.usable)), _RULE)
    missing = [ruling.clip_id for ruling in usable if ruling.clip_id not in at_hand]
    return ExportSummary(str(space.usable), len(rows), missing)


def withdraw_from_export(workspace: Workspace, private: set[str]) -> None:
    """A clip can be flagged after it was exported."""
    table = workspace.usable / "usable.csv"
    if table.exists() and private & {
        line.partition(",")[0] for line in table.read_text().splitlines()
    }:
        export_usable(
            workspace.root, UsableRule(**json.loads((workspace.usable / _RULE).read_bytes()))
        )


def _row(ruling: Ruling, clip: Clip) -> dict[str, Any]:
    row = vars(clip) | {question: ruling.answer(question) for question in QUESTIONS}
    row |= {
        "recording": clip.recording,
        "direction": ruling.direction_of(clip),
        "duration_s": round(clip.end_s - clip.start_s, 3),
        "event_s": round(clip.event_s - clip.start_s, 3),
        "votes": len(ruling.votes),
    }
    return {name: row.get(name) for name in SCHEMA.names}


def _write_shard(path: Path, rows: Iterable[dict[str, Any]], videos: Path) -> None:
    with atomic_file(path) as file:
        for row in rows:
            row["shard"], video = path.name, (videos / f"{row['clip_id']}.mp4").read_bytes()
            file.write(encode_record(row["clip_id"], video, json.dumps(row).encode(), b".mp4"))
        file.write(END_OF_ARCHIVE)


def _card(rows: list[dict[str, Any]], labelled: int, rule: UsableRule) -> str:
    def counts(column: str) -> str:
        found = Counter(row[column] or "none" for row in rows).most_common(20)
        return f"| `{column}` | {', '.join(f'{value} {count:,}' for value, count in found)} |"

    allowed = "\n".join(f"- `{q}`: {', '.join(rule.allowed(q))}" for q in QUESTIONS)
    tables = "\n".join(map(counts, ("object", "kind", "direction", *QUESTIONS, "votes")))
    return f"""# Clips in which an object goes out of view

{len(rows):,} usable clips of {labelled:,} labelled ones, from \
{len({row["recording"] for row in rows}):,} recordings, mined and exported with headcam.

**The clips may show identifiable children. They stay under the terms of their source recordings.**
No file name, date or path of a source is in this folder, nor any clip that was flagged private.

## Usable

Nobody flagged the clip, and the answers with the most votes are among these:

{allowed}

## Files

`usable.parquet` and `usable.csv` have one row for each clip. The tars are WebDataset shards of
`CLIP_ID.mp4` (H.264, no sound) and `CLIP_ID.json` (the row). `event_s` is the time in the clip at
which the object is gone, and `recording` is a hash of the source video.

`object`, `kind` and `event_s` come from models. The three labels are the majority's, and are empty
for a tie. `direction` is the majority's, or the tracker's where nobody gave one.

## Contents

| Column | Most common values |
|---|---|
{tables}
"""

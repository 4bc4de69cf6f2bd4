"""`clips/`: the latest candidates, every clip that was ever verified, and the MP4s."""

from collections.abc import Iterable
from dataclasses import fields
from pathlib import Path
from typing import Any

import pyarrow as pa

from headcam.schemas import versions
from headcam.schemas.clips import Clip, Sighting
from headcam.storage.atomic import write_if_changed
from headcam.storage.tables import arrow_type, kept_rows, load_table, table_bytes, versioned_schema

SCHEMA = versioned_schema(versions.CLIPS, **{f.name: arrow_type(f.type) for f in fields(Clip)})


def load_clips(path: Path) -> list[Clip] | None:
    """None if the file is missing or damaged."""
    table = load_table(path, SCHEMA)
    return None if table is None else list(map(_clip, table.to_pylist()))


def read_clips(path: Path) -> list[Clip]:
    """Empty if the file is missing."""
    return list(map(_clip, kept_rows(path, SCHEMA, "delete it and run `headcam mine` again")))


def _clip(row: dict[str, Any]) -> Clip:
    row["track"] = tuple(Sighting(**sighting) for sighting in row["track"])
    return Clip(**row)


def write_clips(path: Path, clips: Iterable[Clip]) -> None:
    rows = [vars(clip) | {"track": [s._asdict() for s in clip.track]} for clip in clips]
    write_if_changed(path, table_bytes(pa.Table.from_pylist(rows, SCHEMA)))


def cut_clip_ids(folder: Path) -> set[str]:
    """The clips that have a video in the folder."""
    return {path.stem for path in folder.glob("*.mp4")}

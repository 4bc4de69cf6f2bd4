"""`clips/`: the latest candidates, every clip that was ever verified, and the MP4s."""

from collections.abc import Iterable
from dataclasses import fields
from pathlib import Path

import pyarrow as pa

from headcam.schemas import versions
from headcam.schemas.clips import Clip, Sighting
from headcam.schemas.errors import HeadcamError
from headcam.storage.atomic import write_if_changed
from headcam.storage.tables import arrow_type, load_table, table_bytes, versioned_schema

SCHEMA = versioned_schema(versions.CLIPS, **{f.name: arrow_type(f.type) for f in fields(Clip)})


def load_clips(path: Path) -> list[Clip] | None:
    """None if the file is missing or damaged."""
    if (table := load_table(path, SCHEMA)) is None:
        return None
    rows = table.to_pylist()
    return [Clip(**row | {"track": tuple(Sighting(**s) for s in row["track"])}) for row in rows]


def read_clips(path: Path) -> list[Clip]:
    """Empty if the file is missing."""
    clips = load_clips(path)
    if clips is None and path.exists():
        raise HeadcamError(
            f"{path} is damaged. Restore it from a copy, or delete it and run `headcam mine` again."
        )
    return clips or []


def write_clips(path: Path, clips: Iterable[Clip]) -> None:
    rows = [vars(clip) | {"track": [s._asdict() for s in clip.track]} for clip in clips]
    write_if_changed(path, table_bytes(pa.Table.from_pylist(rows, SCHEMA)))


def cut_clip_ids(folder: Path) -> set[str]:
    """The clips that have a video in the folder."""
    return {path.stem for path in folder.glob("*.mp4")}

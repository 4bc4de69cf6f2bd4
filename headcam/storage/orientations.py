"""`orientation.parquet`: what the check decided about each video's bytes."""

from collections.abc import Iterable
from typing import NamedTuple

import pyarrow as pa

from headcam.schemas import versions
from headcam.storage.atomic import write_if_changed
from headcam.storage.locks import locked
from headcam.storage.tables import arrow_type, kept_rows, table_bytes, versioned_schema
from headcam.storage.workspace import Workspace


class Decision(NamedTuple):
    recording: str
    """The first 16 digits of its content id."""
    video: str
    turned: bool
    corrected: bool
    """It is the exception in its collection."""
    score: float
    """For `turned` being right: about 1 for a usual file, and 0 for a toss-up."""
    method: str


_SCHEMA = versioned_schema(
    versions.ORIENTATIONS, **{name: arrow_type(t) for name, t in Decision.__annotations__.items()}
)


def read_decisions(workspace: Workspace) -> dict[str, Decision]:
    rows = kept_rows(workspace.root / "orientation.parquet", _SCHEMA, "delete it to decide anew")
    return {row["recording"]: Decision(**row) for row in rows}


def record_decisions(
    workspace: Workspace, news: Iterable[Decision], forget: Iterable[str] = ()
) -> None:
    with locked(workspace.bookkeeping / "orientation.lock"):
        decisions = read_decisions(workspace) | {each.recording: each for each in news}
        rows = [decisions[name]._asdict() for name in sorted(decisions.keys() - set(forget))]
        if decisions:
            table = table_bytes(pa.Table.from_pylist(rows, _SCHEMA))
            write_if_changed(workspace.root / "orientation.parquet", table)

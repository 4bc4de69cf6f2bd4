"""`withdrawn.parquet`: what was purged, by hash, so that no later run brings it back."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import replace

import pyarrow as pa

from headcam.schemas import versions
from headcam.schemas.fingerprint import fingerprint
from headcam.schemas.videos import Interval, Video
from headcam.storage.atomic import atomic_file
from headcam.storage.tables import kept_table, table_bytes, versioned_schema
from headcam.storage.workspace import Workspace

WHOLE = Interval(0.0, math.inf)
_SCHEMA = versioned_schema(
    versions.WITHDRAWALS, key=pa.string(), start_s=pa.float64(), end_s=pa.float64()
)


def key_of(kind: str, name: object) -> str:
    """For anything but a video's bytes, whose key is the first 16 digits of their hash."""
    return fingerprint(kind, name)


def own_keys(video: Video) -> list[str]:
    """Its bytes, and its name in its dataset. In a plain folder, another may take that name."""
    recording = video.recording
    named = [key_of("recording", recording.identity)] if recording.dataset != "folder" else []
    return [*filter(None, [video.id]), *named]


class Withdrawals:
    def __init__(self, workspace: Workspace) -> None:
        self._path = workspace.root / "withdrawn.parquet"
        self.spans: dict[str, set[Interval]] = {}
        table = kept_table(self._path, _SCHEMA, "delete it and run `headcam purge` again")
        for row in table.to_pylist():
            self.spans.setdefault(row["key"], set()).add(Interval(row["start_s"], row["end_s"]))

    def add(self, spans: Mapping[str, Iterable[Interval]]) -> None:
        for key, each in spans.items():
            self.spans.setdefault(key, set()).update(each)
        rows = [
            {"key": k, **s._asdict()} for k in sorted(self.spans) for s in sorted(self.spans[k])
        ]
        with atomic_file(self._path, durable=True) as file:
            file.write(table_bytes(pa.Table.from_pylist(rows, _SCHEMA)))

    def spans_of(self, video: Video) -> set[Interval]:
        subject = (video.recording.subject or "").lower()
        keys = [*own_keys(video), key_of("subject", subject)] if self.spans else []
        return {span for key in keys for span in self.spans.get(key, ())}

    def has_clip(self, clip_id: str) -> bool:
        return bool(self.spans) and key_of("clip", clip_id) in self.spans

    def applied(self, video: Video) -> Video | None:
        """With the withdrawn spans as redactions. None if all of it is withdrawn."""
        recording = video.recording
        if not (spans := self.spans_of(video)):
            return video
        redacted = tuple(sorted(spans | set(recording.redacted)))
        return None if WHOLE in spans else Video(replace(recording, redacted=redacted), video.probe)

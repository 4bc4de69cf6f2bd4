"""The pack stage: a shard set is a shuffled view of stored frames, made by copying bytes."""

import json
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from headcam.jobs.runner import Runner
from headcam.pipelines.write_set import Packed, finished_set, write_missing_shards
from headcam.schemas import versions
from headcam.schemas.fingerprint import fingerprint
from headcam.schemas.videos import Video
from headcam.shards.chance import seed_of
from headcam.shards.keys import TIME_DIGITS, key_start
from headcam.shards.layout import microseconds, shard_bounds, shuffle_ranks
from headcam.shards.staging import Staging
from headcam.shards.tar import META_FIELDS, OVERHEAD_BYTES
from headcam.storage.folders import Folder
from headcam.storage.frame_store import FRAME, DamagedUnitError, FrameStore, StoredPiece, read_jpeg

_ROW = np.dtype([*FRAME.descr, ("unit", "i4"), ("video", "i4")])
_MAX_OPEN_FILES = 128


class VideoText(NamedTuple):
    """What all samples of a video share."""

    key_start: str
    json_start: bytes

    @classmethod
    def of(cls, video: Video) -> "VideoText":
        meta = json.dumps({name: getattr(video.recording, name) for name in META_FIELDS})
        start = key_start(video.recording.dataset, video.probe.content_id)
        return cls(start, f'{meta[:-1]}, "time_s": '.encode())


class ShardPlan(NamedTuple):
    number: int
    rows: NDArray[np.void]
    units: dict[int, str]
    videos: dict[int, VideoText]


@dataclass(frozen=True)
class WriteShard:
    store: FrameStore
    staging: Staging

    def __call__(self, plan: ShardPlan) -> str | None:
        """None, or the name of a stored unit that turned out to be damaged."""
        files: dict[str, int] = {}
        try:
            self.staging.write_shard(plan.number, self._samples(plan, files))
        except DamagedUnitError as error:
            return str(error)
        finally:
            for file in files.values():
                os.close(file)
        return None

    def _samples(
        self, plan: ShardPlan, files: dict[str, int]
    ) -> Iterator[tuple[str, bytes, bytes]]:
        stamps = microseconds(plan.rows["time_s"]).tolist()
        for row, stamp in zip(plan.rows.tolist(), stamps, strict=True):
            time_s, offset, size, checksum, unit_number, video_number = row
            unit, video = plan.units[unit_number], plan.videos[video_number]
            if unit not in files:
                if len(files) >= _MAX_OPEN_FILES:
                    os.close(files.popitem()[1])
                files[unit] = self.store.open_jpegs(unit)
            jpg = read_jpeg(files[unit], unit, offset, size, checksum)
            yield (
                video.key_start + str(stamp).zfill(TIME_DIGITS),
                jpg,
                b"%b%a}" % (video.json_start, time_s),
            )


def pack_shards(
    pieces: Sequence[tuple[Video, StoredPiece]],
    store: FrameStore,
    target: Folder,
    settings: dict[str, Any],
    runner: Runner,
    check_disk: bool = True,
) -> Packed:
    """Raises `DamagedUnitError` with every stored unit that has to be decoded again."""
    view = _View([(video, piece) for video, piece in pieces if piece.frames], settings["seed"])
    staging = Staging(target.parent, target.name, view.fingerprint(target.name, settings))
    if manifest := finished_set(staging, runner):
        return Packed(manifest, rebuilt=False)

    rows = view.shuffled_rows(store)
    shards = [rows[start:stop] for start, stop in shard_bounds(len(rows))]
    size = (int(rows["size"].sum(dtype=np.int64)) + len(rows) * OVERHEAD_BYTES) * check_disk
    work, limit_s = WriteShard(store, staging), 120 + len(shards[0]) / 5
    outcomes = write_missing_shards(
        staging, len(shards), lambda n: view.plan(n, shards[n]), work, limit_s, size, runner
    )
    damaged = set(filter(None, outcomes))
    if damaged:
        raise DamagedUnitError(*damaged)
    hours = round(sum(video.usable_s for video in view.videos) / 3600, 6)
    counts = {"videos": len(view.videos), "hours": hours}
    return Packed(staging.publish(view.index_columns(shards), settings, counts), rebuilt=True)


class _View:
    """The frames of a set, with units and videos numbered so that a row takes 36 bytes."""

    def __init__(self, pieces: Sequence[tuple[Video, StoredPiece]], seed: int) -> None:
        self._pieces, self._seed = pieces, seed
        self.videos = list({video.recording.video: video for video, _ in pieces}.values())
        self._texts = [VideoText.of(video) for video in self.videos]
        numbers = {video.recording.video: number for number, video in enumerate(self.videos)}
        self._by_unit: dict[str, list[tuple[int, StoredPiece]]] = {}
        for video, piece in pieces:
            self._by_unit.setdefault(piece.unit, []).append((numbers[video.recording.video], piece))
        self._units = list(self._by_unit)

    def fingerprint(self, name: str, settings: dict[str, Any]) -> str:
        pieces = [(piece.piece, piece.size_bytes) for _, piece in self._pieces]
        videos = [(text.key_start, text.json_start.decode()) for text in self._texts]
        return fingerprint(versions.SHARDS, name, settings, pieces, videos)

    def shuffled_rows(self, store: FrameStore) -> NDArray[np.void]:
        rows = np.empty(sum(piece.frames for _, piece in self._pieces), _ROW)
        ranks, filled = np.empty(len(rows), np.uint64), 0
        lots = [seed_of(self._seed, text.key_start) for text in self._texts]
        for unit_number, frames in enumerate(self._read_units(store)):
            for video_number, piece in self._by_unit[self._units[unit_number]]:
                part = rows[filled : filled + piece.frames]
                part[list(FRAME.names or ())] = frames[piece.first_row :][: piece.frames]
                part["unit"], part["video"] = unit_number, video_number
                ranks[filled:][: piece.frames] = shuffle_ranks(lots[video_number], part["time_s"])
                filled += piece.frames
        return rows.take(ranks.argsort())

    def _read_units(self, store: FrameStore) -> Iterator[NDArray[np.void]]:
        with ThreadPoolExecutor(8) as threads:  # hides the latency of a network file system
            for start in range(0, len(self._units), 256):
                yield from threads.map(store.frames_of, self._units[start : start + 256])

    def plan(self, number: int, rows: NDArray[np.void]) -> ShardPlan:
        units = {n: self._units[n] for n in rows["unit"].tolist()}
        return ShardPlan(number, rows, units, {n: self._texts[n] for n in rows["video"].tolist()})

    def index_columns(self, shards: list[NDArray[np.void]]) -> Iterator[dict[str, Any]]:
        by_video = {
            name: np.array([getattr(video.recording, name) for video in self.videos], object)
            for name in ("video", "subject", "age_days")
        }
        for rows in shards:
            columns = {name: values[rows["video"]].tolist() for name, values in by_video.items()}
            yield columns | {"time_s": rows["time_s"]}

"""A workspace's stored frames, video by video."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache, partial

import numpy as np
import simplejpeg
from numpy.typing import NDArray

from headcam.pipelines.extract import plan_pieces
from headcam.schemas.errors import HeadcamError
from headcam.schemas.fingerprint import fingerprint
from headcam.schemas.settings import FrameSettings, Source
from headcam.schemas.videos import Video
from headcam.storage.catalog import read_videos
from headcam.storage.frame_store import DamagedUnitError, FrameStore, StoredPiece, read_jpeg
from headcam.storage.workspace import Workspace

FPS = 5
_LEAST_FPS = 3


class Reel:
    """One video's frames in time order."""

    def __init__(
        self, times: NDArray[np.float64], checksums: list[int], jpg: Callable[[int], bytes]
    ) -> None:
        self.times, self.checksums, self.jpg = times, checksums, jpg
        self.image = lru_cache(maxsize=64)(self._decode)

    def _decode(self, frame: int) -> NDArray[np.uint8]:
        return np.asarray(simplejpeg.decode_jpeg(self.jpg(frame)))

    def at(self, time_s: float) -> int:
        """The first frame from that time on, or else the last."""
        return min(int(self.times.searchsorted(time_s - 0.02)), len(self.times) - 1)


@dataclass(frozen=True)
class Footage:
    root: str
    video: Video
    pieces: tuple[StoredPiece, ...]
    fps: float

    @property
    def name(self) -> str:
        return self.video.recording.video

    @property
    def fingerprint(self) -> str:
        return fingerprint([(piece.piece, piece.size_bytes) for piece in self.pieces])

    @property
    def hours(self) -> float:
        return self.video.probe.duration_s / 3600

    def reel(self, store: FrameStore) -> Reel:
        """Use it, and read its frames, within `damage_as`."""
        parts = [store.frames_of(p.unit)[p.first_row :][: p.frames] for p in self.pieces]
        units = np.repeat([piece.unit for piece in self.pieces], [len(part) for part in parts])
        step = max(round(self.fps / FPS), 1)
        rows, units = np.concatenate(parts)[::step], units[::step]
        return Reel(rows["time_s"], rows["checksum"].tolist(), partial(_jpg, store, rows, units))


def _jpg(store: FrameStore, rows: NDArray[np.void], units: NDArray[np.str_], frame: int) -> bytes:
    _, offset, size, checksum = rows[frame].tolist()
    file = store.open_jpegs(unit := str(units[frame]))
    try:
        return read_jpeg(file, unit, offset, size, checksum)
    finally:
        os.close(file)


@contextmanager
def damage_as(kind: type[Exception]) -> Iterator[None]:
    try:
        yield
    except DamagedUnitError as error:
        raise kind(
            f"frames/{error}.jpegs is damaged; delete it and run `headcam shards` again"
        ) from error


def stored_footage(workspace: Workspace, child: str | None) -> list[Footage]:
    """Each video once, in the best of the forms in which it is stored."""
    store = FrameStore(workspace)
    found: dict[str, Footage] = {}
    children = child and Source("", "saycam", child).child
    stored = store.pieces()
    choices = sorted((s for s in store.settings_used() if s.fps >= _LEAST_FPS), key=_preference)
    for root, video in read_videos(workspace):
        if children and video.recording.subject not in tuple(children):
            continue
        options = []
        for settings in choices:
            wanted = plan_pieces([video], settings)
            pieces = tuple(stored[piece.name] for piece in wanted if piece.name in stored)
            options.append(Footage(root, video, pieces, settings.fps))
        best = max(options, key=lambda footage: len(footage.pieces), default=None)
        if best and any(piece.frames for piece in best.pieces):
            found.setdefault(video.probe.content_id, best)
    if not found:
        raise HeadcamError(
            f"{workspace.root} has no stored frames{f' of child {children}' if children else ''} "
            f"at {_LEAST_FPS} fps or more. Run `headcam shards` on the videos first, at 5 fps."
        )
    return list(found.values())


def _preference(settings: FrameSettings) -> tuple[object, ...]:
    return (
        settings.recipe != "full",
        abs(settings.fps - FPS),
        -settings.short_side,
        -settings.quality,
    )

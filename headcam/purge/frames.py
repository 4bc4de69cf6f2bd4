"""Purge `frames/`. What stays of a piece gets the name that decoding it anew would give."""

import os
from dataclasses import replace

from headcam.pipelines.extract import plan_pieces
from headcam.schemas.quality import Quality
from headcam.schemas.videos import Interval
from headcam.storage.catalog import read_catalog
from headcam.storage.frame_store import DamagedUnitError, FrameStore, StoredPiece, read_jpeg
from headcam.storage.withdrawals import Withdrawals
from headcam.storage.workspace import Workspace

_Fate = tuple[str, tuple[Interval, ...]]
"""A piece's new name, and the spans that it loses."""


def purge_frames(workspace: Workspace, withdrawals: Withdrawals) -> int:
    store, untouched, fates = FrameStore(workspace), set(), dict[str, _Fate]()
    for _, video, _ in read_catalog(workspace):
        if not withdrawals.spans_of(video):
            untouched.add(video.probe.content_id)
        elif after := withdrawals.applied(video):
            for settings in store.settings_used():
                for turned in (False, True):
                    both = (
                        replace(v, recording=replace(v.recording, turned=turned))
                        for v in (video, after)
                    )
                    for old, new in zip(*(plan_pieces([v], settings) for v in both), strict=True):
                        fates[old.name] = fates[new.name] = new.name, after.recording.redacted

    units, removed = store.units(), 0
    for unit, pieces in units.items():
        kept = [
            (p, fates.get(p.piece, (p.piece, ())))
            for p in pieces
            if p.piece in fates or p.content_id in untouched
        ]
        if [name for _, (name, _) in kept] != [piece.piece for piece in pieces]:
            removed += sum(piece.frames for piece in pieces) - _copy(store, unit, kept)
            store.discard(unit)
    whole = store.units()
    for unit, path in list(store.files()):
        if unit not in whole:  # damaged, so that nothing says what is in it
            path.unlink()
    return removed


def _copy(store: FrameStore, unit: str, kept: list[tuple[StoredPiece, _Fate]]) -> int:
    """The number of frames in the new unit."""
    if not kept:
        return 0
    rows, file = store.frames_of(unit), store.open_jpegs(unit)
    try:
        with store.new_unit([name for _, (name, _) in kept]) as writer:
            for piece, (name, spans) in kept:
                for time_s, *place in rows[piece.first_row :][: piece.frames].tolist():
                    if not any(start_s <= time_s <= end_s for start_s, end_s in spans):
                        writer.add_frame(
                            time_s, read_jpeg(file, unit, *place[:3]), Quality(*place[3:])
                        )
                writer.end_piece(name, piece.content_id, piece.damaged_s)
    except DamagedUnitError:
        return 0
    finally:
        os.close(file)
    return len(writer.rows)

"""Tables that say which videos are upright, and which are not head-mounted views."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from headcam.schemas.errors import HeadcamError
from headcam.schemas.settings import Location
from headcam.schemas.videos import Recording
from headcam.sources.listing import Listing, stem
from headcam.sources.spreadsheet import read_sheet

_UPRIGHT, _ALLOCENTRIC = "right_side_up", "allocentric"
# Later ones overrule earlier ones: a lab's own table corrects the public one.
_USUAL_NAMES = (
    "video_right-side-up.csv",
    "saycam_allocentric_videos.csv",
    "allocentric.csv",
    "orientation.csv",
)


def apply_tables(
    listing: Listing, given: Sequence[Location], identity_of: Callable[[str], str | None]
) -> None:
    """Set `turned`, and leave allocentric videos out. `given` overrules the tables found."""
    beside = {name.lower(): name for name in listing.other_files or listing.folder.entries()}
    found = [str(listing.folder / beside[name]) for name in _USUAL_NAMES if name in beside]
    flags: dict[str, dict[str, bool]] = {_UPRIGHT: {}, _ALLOCENTRIC: {}}
    for file in (*found, *given):
        for column, values in _read_flags(file, identity_of).items():
            flags[column] |= values
    if not any(flags.values()):
        _note_uncovered(listing, sum(recording.turned for recording in listing.recordings))
        return

    kept, uncovered, matched = [], 0, False
    for recording in listing.recordings:
        upright, allocentric = (_look_up(flags[column], recording) for column in flags)
        matched |= upright is not None or allocentric is not None
        if not allocentric:
            uncovered += upright is None and recording.turned
            kept.append(recording if upright is None else replace(recording, turned=not upright))
    if not matched:
        listing.notes.append(
            f"No row of {', '.join(map(str, (*found, *given)))} names a video here."
        )
    if left_out := len(listing.recordings) - len(kept):
        listing.notes.append(f"Left out as not head-mounted: {left_out} video(s).")
    _note_uncovered(listing, uncovered)
    listing.recordings = kept


def _note_uncovered(listing: Listing, count: int) -> None:
    if count:
        listing.notes.append(
            f"Turned by 180° without a row in orientation.csv: {count} video(s). "
            "About one SAYCam file in eleven is stored upright; list those there."
        )


def _look_up(values: dict[str, bool], recording: Recording) -> bool | None:
    path = recording.video.lower()
    names = (path, path.rpartition(".")[0], recording.identity.lower(), path.rpartition("/")[2])
    return next((values[name] for name in (*names, stem(path)) if name in values), None)


def _read_flags(
    file: Location, identity_of: Callable[[str], str | None]
) -> dict[str, dict[str, bool]]:
    columns, rows = read_sheet(file, "video")
    flags: dict[str, dict[str, bool]] = {c: {} for c in (_UPRIGHT, _ALLOCENTRIC) if c in columns}
    if not flags:
        raise HeadcamError(
            f"{file} has the columns {', '.join(columns)}. Add {_UPRIGHT} or {_ALLOCENTRIC}."
        )
    for row in rows:
        path = row["video"].replace("\\", "/").removeprefix("./")
        name = (identity_of(path) or path).lower()
        for column, values in flags.items():
            flag = row.flag(column)
            if flag is not None and values.setdefault(name, flag) != flag:
                raise row.error(f"an earlier row gives {path} another {column}. Remove one.")
    return flags

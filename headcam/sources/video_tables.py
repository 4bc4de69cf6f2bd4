"""Tables that say which videos are upright, and which are not head-mounted views."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from headcam.schemas.errors import HeadcamError
from headcam.schemas.settings import Location
from headcam.schemas.videos import Recording
from headcam.sources.listing import Listing, stem
from headcam.sources.spreadsheet import read_sheet
from headcam.storage.csv_files import write_csv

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
        return

    left_out, matched = set(), False
    for place, recording in enumerate(listing.recordings):
        upright, allocentric = (_look_up(flags[column], recording) for column in flags)
        matched |= upright is not None or allocentric is not None
        if allocentric:
            left_out.add(recording.video)
        if upright is not None:
            listing.recordings[place] = replace(recording, turned=not upright, in_table=True)
    if not matched:
        listing.notes.append(
            f"No row of {', '.join(map(str, (*found, *given)))} names a video here."
        )
    listing.leave_out(left_out, "not head-mounted")


def merge_orientation(file: Location, saved: Path) -> int:
    """Add a table's rows to the workspace's own, and give their number."""
    tables = [
        _read_flags(each, lambda _: None) for each in ([saved, file] if saved.exists() else [file])
    ]
    if _UPRIGHT not in tables[-1]:
        raise HeadcamError(f"{file} has no column {_UPRIGHT}. Check that it is the right file.")
    rows = sorted({k: v for table in tables for k, v in table.get(_UPRIGHT, {}).items()}.items())
    write_csv(saved, ("video", _UPRIGHT), ((name, int(upright)) for name, upright in rows))
    return len(tables[-1][_UPRIGHT])


def upright_in(
    file: Location, identity_of: Callable[[str], str | None]
) -> Callable[[Recording], bool | None]:
    return partial(_look_up, _read_flags(file, identity_of).get(_UPRIGHT, {}))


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

"""Lists of recordings, stretches or children to leave out."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import NamedTuple

from headcam.schemas.errors import HeadcamError
from headcam.schemas.settings import Location
from headcam.schemas.videos import Interval, Video
from headcam.sources import ego4d, saycam
from headcam.sources.listing import stem
from headcam.sources.spreadsheet import Row, read_list
from headcam.storage.withdrawals import WHOLE

_NAMES = ("video", "videos", "recording", "file", "filename", "file_name", "child", "subject")
_START, _END = r"(start|from|begin)", r"(end|stop|to|until)"
_TIME = re.compile(r"(?:(?:(\d+):)?(\d+):)?(\d+(?:[.,]\d+)?)\s*(?:s|sec)?")


class Exclusion(NamedTuple):
    name: str
    span: Interval
    row: Row


def read_exclusions(file: Location) -> list[Exclusion]:
    """`video`, and perhaps `start_s` and `end_s`; or one name on each line."""
    found = []
    for row in read_list(file, _NAMES, needs_key_with=(*_NAMES, "start_s", "end_s")):
        span = Interval(_time(row, _START, 0.0), _time(row, _END, math.inf))
        if span.end_s <= span.start_s:
            raise row.error("the span ends before it starts. Swap the times, or correct one.")
        name = row["video"].replace("\\", "/").removeprefix("./").rstrip("/").lower()
        found.append(Exclusion(name, span, row))
    if not found:
        raise HeadcamError(f"{file} names nothing. Put one video on each line.")
    return found


def _time(row: Row, name: str, otherwise: float) -> float:
    pattern = rf"{name}(_time)?(_\(?(s|sec|seconds)\)?)?"
    for column, text in row.cells.items():
        if re.fullmatch(pattern, column) and text.lower() not in ("", "na", "n/a", "nan", "-"):
            if not (match := _TIME.fullmatch(text)) or re.fullmatch(r"[1-9]\d{0,2},\d{3}", text):
                raise row.error(f"{column} is {text!r}. Write seconds, as 83.5, or 0:01:23.5.")
            hours, minutes, seconds = (float(x.replace(",", ".")) for x in match.groups("0"))
            return 3600 * hours + 60 * minutes + seconds
        if re.match(rf"{name}_", column) and text and not re.fullmatch(pattern, column):
            raise row.error(f"{column} is not understood. Name the columns start_s and end_s.")
    return otherwise


class Finder:
    """Which videos a row means: by path, name, folder, pattern, hash or child."""

    def __init__(self, videos: Iterable[Video]) -> None:
        self._videos = list(videos)
        self._by: dict[tuple[str, str], list[Video]] = defaultdict(list)
        for video in self._videos:
            recording, path = video.recording, video.recording.video.lower()
            parts = path.split("/")
            keys = [("path", path), ("path", video.id), ("stem", stem(path))]
            keys += [
                ("path", path.rpartition(".")[0]),
                ("subject", (recording.subject or "").lower()),
            ]
            keys += [("folder", "/".join(parts[:end])) for end in range(1, len(parts))]
            keys += [("identity", recording.identity.lower())] * (recording.dataset != "folder")
            for key in keys:
                self._by[key].append(video)

    def is_subject(self, name: str) -> bool:
        return ("subject", name) in self._by

    def find(self, exclusion: Exclusion) -> list[Video]:
        """With the other downloads of each. None at all if the name is unknown."""
        name, span, row = exclusion
        found = self._named(exclusion)
        longest_s = max((video.probe.duration_s for video in found), default=0)
        if span != WHOLE and 0 < longest_s < span.start_s:
            raise row.error(
                f"the span starts at {span.start_s:g} s, and {name} has {longest_s:.0f} s. "
                "A spreadsheet may have taken minutes for hours; write seconds."
            )
        named = (v.recording.identity.lower() for v in found if v.recording.dataset != "folder")
        return found + [other for each in set(named) for other in self._by["identity", each]]

    def _named(self, exclusion: Exclusion) -> list[Video]:
        name, parts = exclusion.name, exclusion.name.split("/")
        identity = (saycam.identity_of(name) or ego4d.identity_of(name) or name).lower()
        if "*" in name:
            pattern = name.replace("[", "[[]")
            paths = ((v, v.recording.video.lower()) for v in self._videos)
            return [v for v, p in paths if any(fnmatchcase(x, pattern) for x in _forms(p, v))]
        keys = [("subject", name), ("identity", identity), ("folder", name)]
        keys += [("path", "/".join(parts[start:])) for start in range(len(parts))]  # if absolute
        if found := next((self._by[key] for key in keys if key in self._by), None):
            return list(found)
        alike = self._by.get(("stem", stem(name)), []) if len(parts) == 1 else []
        if len({video.probe.content_id for video in alike}) > 1:
            paths_text = " and ".join(video.recording.video for video in alike[:2])
            raise exclusion.row.error(f"{name} could be {paths_text}. Give its path.")
        return list(alike)


def _forms(path: str, video: Video) -> tuple[str, ...]:
    return path, path.rpartition("/")[2], video.recording.identity.lower()


def unknown(exclusion: Exclusion) -> HeadcamError:
    return exclusion.row.error(
        f"the workspace has no video {exclusion.row['video'][:200]!r}. Check its spelling. "
        "If the list also covers videos that are not here, add --ignore-unknown."
    )

"""Keep clips that are flagged private out of all that is meant to be passed on."""

from headcam.annotation.export import withdraw_from_export
from headcam.annotation.store import read_labels
from headcam.annotation.voting import private_clips
from headcam.schemas.videos import Interval
from headcam.storage.clips import read_clips
from headcam.storage.workspace import Workspace
from headcam.task_sets.withdraw import Barred, withdraw

_AROUND_S = 30  # whatever was private does not begin and end with the clip


def private_spans(workspace: Workspace, private: set[str]) -> Barred:
    barred: dict[str, list[Interval]] = {}
    for clip in read_clips(workspace.known_clips, tracks=False) if private else ():
        if clip.clip_id in private:
            span = Interval(clip.start_s - _AROUND_S, clip.end_s + _AROUND_S)
            barred.setdefault(clip.recording, []).append(span)
    return barred


def withdraw_private(workspace: Workspace) -> None:
    private = private_clips(read_labels(workspace))
    withdraw_from_export(workspace, private)
    withdraw(workspace, private_spans(workspace, private))

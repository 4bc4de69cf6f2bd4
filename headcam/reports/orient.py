"""`headcam orient`: check which way up the videos are, and make a page on which to correct that."""

import math
from dataclasses import dataclass, replace
from functools import cache
from typing import NamedTuple

from headcam.jobs.job import open_job
from headcam.jobs.local import workers_device
from headcam.models.weights import located
from headcam.pipelines.footage import Footage, stored_footage
from headcam.pipelines.orientation.check import check_orientation, oriented
from headcam.pipelines.orientation.features import Look
from headcam.reports.sheets import MOST_SHEETS, sheet_urls
from headcam.schemas.errors import HeadcamError, require_extra
from headcam.schemas.settings import Device, EngineName, Location
from headcam.sources.find import dataset_module
from headcam.sources.video_tables import merge_orientation, upright_in
from headcam.storage.atomic import write_if_changed
from headcam.storage.orientations import Decision, read_decisions
from headcam.storage.pages import render_page
from headcam.storage.workspace import Workspace


@dataclass(frozen=True)
class OrientSummary:
    page: str
    videos: int
    in_tables: int
    checked: int
    corrected: list[str]
    """The exceptions that the check has found, now or before."""
    undecided: dict[str, int]
    """By reason."""
    to_decode: list[str]
    """Those whose stored frames are the wrong way up until `headcam shards` runs again."""


class _Row(NamedTuple):
    footage: Footage
    turned: bool
    sureness: float
    basis: str

    @property
    def is_stale(self) -> bool:
        return self.turned != self.footage.video.recording.turned


def orient(
    workspace: Location = "workspace",
    *,
    backbone: str | None = None,
    table: Location | None = None,
    child: str | None = None,
    device: Device = "auto",
    engine: EngineName | None = None,
    workers: int | None = None,
    progress: bool = True,
) -> OrientSummary:
    """`table` is an `orientation.csv` to keep in the workspace. No video is opened."""
    space = Workspace.existing(workspace)
    if backbone:
        require_extra("mine")
    with open_job(space, "orient", [], engine, workers, progress) as runner:
        if not (videos := stored_footage(space, child, least_fps=0)):
            raise HeadcamError(f"{space.root} has no such frames. Run `headcam shards` first.")
        if table:
            merge_orientation(table, space.orientation_table)
        saved = _saved(space, videos)
        videos = [_in_table(footage) if footage.id in saved else footage for footage in videos]
        fitted = [f for f in videos if saved.get(f.id) in (None, f.video.recording.turned)]
        look = Look(
            space, backbone and located(backbone), workers_device(device) if backbone else "cpu"
        )
        checked, decisions = check_orientation(fitted, look, runner), read_decisions(space)
        rows = [_row(f, saved.get(f.id), decisions.get(f.id), checked.scores) for f in videos]
        shown = sorted(rows, key=lambda row: (row.sureness, row.footage.name))[:MOST_SHEETS]
        sheets = sheet_urls(space, [row.footage for row in shown], runner)
        page = render_page("orient.html", rows=shown, sheets=sheets, total=len(rows))
        write_if_changed(space.orientation_page, page)
    decided = [
        decisions[f.id] for f in videos if f.id in decisions and not f.video.recording.in_table
    ]
    return OrientSummary(
        page=str(space.orientation_page),
        videos=len(videos),
        in_tables=sum(footage.video.recording.in_table for footage in videos),
        checked=len(decided),
        corrected=sorted(decision.video for decision in decided if decision.corrected),
        undecided=dict(+checked.undecided),
        to_decode=sorted(row.footage.name for row in rows if row.is_stale),
    )


def _saved(space: Workspace, videos: list[Footage]) -> dict[str, bool]:
    """Whether each is to be turned, by the workspace's table, which `shards` may not have seen."""
    if not space.orientation_table.exists():
        return {}
    table = cache(
        lambda name: upright_in(space.orientation_table, dataset_module(name).identity_of)
    )
    rows = ((f.id, table(f.video.recording.dataset)(f.video.recording)) for f in videos)
    return {name: not upright for name, upright in rows if upright is not None}


def _in_table(footage: Footage) -> Footage:
    recording = replace(footage.video.recording, in_table=True)
    return replace(footage, video=replace(footage.video, recording=recording))


def _row(
    footage: Footage, saved: bool | None, decision: Decision | None, scores: dict[str, float]
) -> _Row:
    recording = footage.video.recording
    if recording.in_table:
        return _Row(footage, recording.turned if saved is None else saved, math.inf, "from a table")
    if decision:
        turned = oriented({footage.id: decision}, footage.video).recording.turned
        verdict = "corrected" if decision.corrected else "checked"
        # A correction is worth a look however sure it is, so it ranks with the doubtful.
        sureness = decision.score / (4 if decision.corrected else 1)
        return _Row(footage, turned, sureness, f"{verdict}, score {decision.score:.2f}")
    return _Row(footage, recording.turned, scores.get(footage.id, 0.0), "undecided")

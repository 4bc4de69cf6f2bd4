"""`headcam pack`, `purge`, `orient` and `report`."""

import math
from collections.abc import Iterator
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

import headcam
from headcam.cli import common
from headcam.cli.common import JsonOption, WorkspaceOption, clear_errors, printable, short
from headcam.schemas.mining import Device
from headcam.schemas.settings import Dataset, Recipe
from headcam.schemas.views import Order, Portion, View, parse_ages
from headcam.storage.disk import format_bytes

if TYPE_CHECKING:
    from headcam.pipelines.make_view import PackSummary
    from headcam.purge.plan import Purged, PurgePlan

IgnoreUnknown = Annotated[
    bool, Option("--ignore-unknown", help="Let the list name videos that are not here.")
]
_STORED = "To choose among stored frames."


def pack(
    workspace: WorkspaceOption = "workspace",
    name: Annotated[str | None, Option(help="The new shard set's name.")] = None,
    child: common.ChildOption = None,
    dataset: Annotated[Dataset | None, Option(help="If the workspace has several.")] = None,
    age_months: Annotated[
        str | None, Option(metavar="FROM:TO", help="6:12 ends before the first birthday.")
    ] = None,
    hours: Annotated[float | None, Option(help="Take a seeded subset of this length.")] = None,
    fraction: Annotated[
        float | None, Option(help="Take this seeded share. 0.01 lies inside 0.1.")
    ] = None,
    by: Annotated[
        Portion | None,
        Option(help="How to take it.", show_default="a fraction by frame, hours by recording"),
    ] = None,
    fps: Annotated[float | None, Option(help="A lower frame rate.")] = None,
    order: Order = View.order,
    seed: Annotated[int, Option(help="For the shuffle and the subset.")] = 0,
    val: Annotated[
        float | None, Option(metavar="SHARE", help="Of recording days, for a set NAME-val.")
    ] = None,
    drop: Annotated[
        list[str] | None, Option(metavar="KIND,KIND", help="dark, blank, blurred, duplicates.")
    ] = None,
    dark_below: Annotated[float, Option(help="A mean grey level.")] = View.dark_below,
    blurred_below: Annotated[float, Option(help="A sharpness.")] = View.blurred_below,
    exclude: Annotated[
        list[str] | None, Option(metavar="FILE", help="Videos, children or spans to leave out.")
    ] = None,
    ignore_unknown: IgnoreUnknown = False,
    without_benchmark: Annotated[
        list[str] | None, Option(metavar="NAME", help="Leave out its test split's days.")
    ] = None,
    short_side: Annotated[int | None, Option(help=_STORED)] = None,
    quality: Annotated[int | None, Option(help=_STORED)] = None,
    recipe: Annotated[Recipe | None, Option(help=_STORED)] = None,
    like: Annotated[
        str | None, Option(metavar="MANIFEST", help="Make that set again, byte for byte.")
    ] = None,
    out: common.OutOption = None,
    engine: common.EngineOption = None,
    workers: common.WorkersOption = None,
    disk_check: common.DiskCheckOption = True,
    as_json: JsonOption = False,
) -> None:
    """Make a shard set from stored frames. No video is opened, and no filter is on unasked."""
    with clear_errors(as_json):
        view = View(
            child=child,
            dataset=dataset,
            age_months=None if age_months is None else parse_ages(age_months),
            hours=hours,
            fraction=fraction,
            by=by,
            fps=fps,
            order=order,
            seed=seed,
            val=val,
            drop=drop or (),
            dark_below=dark_below,
            blurred_below=blurred_below,
            exclude=exclude or (),
            ignore_unknown=ignore_unknown,
            without_benchmark=without_benchmark or (),
            short_side=short_side,
            quality=quality,
            recipe=recipe,
        )
        packed = headcam.pack(
            workspace,
            view,
            name=name,
            like=like,
            out=out,
            engine=engine,
            workers=workers,
            check_disk=disk_check,
        )
    lines = [line for each in filter(None, (packed, packed.val)) for line in _describe_set(each)]
    lines.append(f"Next: headcam train dino --shards {short(packed.path)} --out DIR")
    common.report(as_json, asdict(packed), lines)


def _describe_set(packed: "PackSummary") -> Iterator[str]:
    yield common.made_set(packed)
    yield from (f"  {count:,} frames left out: {step}" for step, count in packed.dropped.items())
    yield from packed.notes


def purge(
    file: Annotated[str, Argument(help="Videos, children or spans, as for `pack --exclude`.")],
    workspace: WorkspaceOption = "workspace",
    shards: Annotated[
        list[str] | None, Option(metavar="DIR", help="A set outside the workspace to purge too.")
    ] = None,
    ignore_unknown: IgnoreUnknown = False,
    yes: common.YesOption = False,
    dry_run: common.DryRunOption = False,
    workers: common.WorkersOption = None,
    as_json: JsonOption = False,
) -> None:
    """Remove recordings from the whole workspace for good, as when a family withdraws consent."""
    with clear_errors(as_json):
        plan = headcam.plan_purge(
            workspace, file, shards=shards or (), ignore_unknown=ignore_unknown
        )
        for line in _describe_plan(plan):
            typer.echo(printable(line), err=as_json)
        purged = plan.carry_out(workers) if not dry_run and common.confirmed(yes) else None
    fields = {"removed": bool(purged), "videos": list(plan.videos)}
    lines = _describe_purge(purged) if purged else ["Nothing was removed. Add --yes to purge."]
    common.report(as_json, fields | (asdict(purged) if purged else {}), lines)


def _describe_plan(plan: "PurgePlan") -> Iterator[str]:
    for video, spans in sorted(plan.videos.items()):
        parts = (f"{a:g} s to {'the end' if b == math.inf else f'{b:g} s'}" for a, b in spans)
        yield f"To remove: {video}, {'all of it' if spans == [(0, math.inf)] else ', '.join(parts)}"
    if plan.strays:
        yield f"To remove: {plan.strays:,} stored frames of videos that have left the catalog"


def _describe_purge(purged: "Purged") -> Iterator[str]:
    yield (
        f"Removed {purged.frames:,} stored frames, {purged.clips:,} clip(s) with their labels, and "
        f"{purged.items:,} benchmark item(s). Later runs will leave these out."
    )
    yield from (f"  {count:,} samples from {short(path)}" for path, count in purged.samples.items())
    yield "Not reached: the videos themselves, copies elsewhere, and models trained on them."
    if purged.clips:
        yield "Next: `headcam label push` removes the clips' tasks from Label Studio."


def orient(
    workspace: WorkspaceOption = "workspace",
    backbone: Annotated[
        str | None, Option(help="Judge with a model, such as facebook/dinov2-small.")
    ] = None,
    table: Annotated[
        str | None, Option("--from", metavar="CSV", help="The table that the page saved.")
    ] = None,
    child: common.ChildOption = None,
    device: Annotated[Device, Option(help="For the backbone.")] = "auto",
    engine: common.EngineOption = None,
    workers: common.WorkersOption = None,
    as_json: JsonOption = False,
) -> None:
    """Check which way up the videos are, and make a page on which to flip them."""
    with clear_errors(as_json):
        found = headcam.orient(
            workspace,
            backbone=backbone,
            table=table,
            child=child,
            device=device,
            engine=engine,
            workers=workers,
        )
    lines = [
        f"Of {found.videos:,} video(s), {found.in_tables:,} are in a table and {found.checked:,} "
        f"are checked; {len(found.corrected):,} of those are the other way up from the rest.",
        *(f"{count:,} are undecided: {why}." for why, count in found.undecided.items()),
        f"Look at them, and flip any: {short(found.page)}",
    ]
    if found.to_decode:
        lines.append(
            f"Next: run `headcam shards` again, which redoes {len(found.to_decode):,} video(s)."
        )
    common.report(as_json, asdict(found), lines)


def report(
    workspace: WorkspaceOption = "workspace",
    out: Annotated[str | None, Option(metavar="FILE", show_default="WORKSPACE/report.html")] = None,
    engine: common.EngineOption = None,
    workers: common.WorkersOption = None,
    as_json: JsonOption = False,
) -> None:
    """Write one page that shows the recordings, their quality, the problems and the clips."""
    with clear_errors(as_json):
        made = headcam.write_report(workspace, out=out, engine=engine, workers=workers)
    size = format_bytes(made.size_bytes)
    common.report(as_json, asdict(made), [f"Open {short(made.path)} in a browser ({size})."])

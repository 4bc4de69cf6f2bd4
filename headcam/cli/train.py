"""`headcam train`."""

import json
from contextlib import suppress
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

import headcam
from headcam.cli.common import JsonOption, clear_errors, report, short
from headcam.schemas.errors import UsageError
from headcam.schemas.settings import MethodName

if TYPE_CHECKING:
    from headcam.training.config import TrainConfig


def train(
    context: typer.Context,
    method: Annotated[MethodName, Argument(help="What to train.")],
    shards: Annotated[
        list[str], Option(metavar="DIR", help="A shard set. Repeat it to mix several.")
    ],
    out: Annotated[
        str | None, Option(metavar="DIR", help="For checkpoints and logs. A run there resumes.")
    ] = None,
    preset: Annotated[
        str | None,
        Option(help="vitb14, vits16, vitb16, vitl16, resnext50; for a CPU, small or debug."),
    ] = None,
    config: Annotated[str | None, Option(metavar="TOML", help="Settings over the preset.")] = None,
    overrides: Annotated[
        list[str] | None,
        Option("--set", metavar="NAME=VALUE", help="A setting over the file. Can be repeated."),
    ] = None,
    steps: Annotated[int | None, Option(help="The step at which to stop.")] = None,
    global_batch: Annotated[int | None, Option(help="Images in a step, over all ranks.")] = None,
    seed: Annotated[int | None, Option(help="For the weights, the order and the crops.")] = None,
    workers: Annotated[int | None, Option(help="Loader processes for each rank.")] = None,
    accept_changes: Annotated[
        bool, Option("--accept-changes", help="Resume although the settings differ.")
    ] = False,
    data_only: Annotated[
        bool, Option("--data-only", help="Only run the input pipeline, and print its rate.")
    ] = False,
    as_json: JsonOption = False,
) -> None:
    """Train a model on shard sets. Run it again to go on, after any kind of stop."""
    with clear_errors(as_json):
        settings = checked_config(context.params)
        if data_only or out is None:
            rate = headcam.measure_input(settings, shards, steps)
            line = f"{rate.images_per_s:,.0f} images/s with {rate.workers} worker(s) for each rank."
            if rate.rank == 0:
                report(as_json, asdict(rate), [line])
            return
        run = headcam.train(settings, shards, out, accept_changes=accept_changes)
    if run.rank == 0:
        lines = [f"Stopped and saved at step {run.step:,}. Run the command again to go on."]
        if run.finished:
            lines = [
                f"Trained to step {run.step:,}. Logs and checkpoint: {short(out)}",
                f"Next: timm.create_model({f'local-dir:{run.exported}'!r}, pretrained=True)",
            ]
        report(as_json, asdict(run), lines)
    raise typer.Exit(0 if run.finished else 130)


def checked_config(options: dict[str, Any]) -> "TrainConfig":
    """The settings that the command's options stand for."""
    if not options["out"] and not options["data_only"]:
        raise UsageError("Give --out, a folder for the checkpoints and logs.")
    overrides: dict[str, Any] = {}
    for setting in options["overrides"] or ():
        name, _, text = (part.strip() for part in setting.partition("="))
        overrides[name := name.replace("-", "_")] = text
        with suppress(ValueError, RecursionError):  # a list; all else is read as its type needs
            overrides[name] = json.loads(text) if text.startswith("[") else text
    for name in ("steps", "global_batch", "seed", "workers"):
        if options[name] is not None:
            overrides[name] = options[name]
    return headcam.train_config(options["method"], options["preset"], options["config"], overrides)

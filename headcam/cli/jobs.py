"""`headcam status`, `clean` and `submit`."""

from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

import headcam
from headcam.cli.common import (
    DryRunOption,
    JsonOption,
    WorkspaceOption,
    YesOption,
    clear_errors,
    confirmed,
    report,
    short,
)
from headcam.cli.train import checked_config, training_sets
from headcam.schemas.errors import UsageError
from headcam.schemas.settings import Spread
from headcam.storage.disk import format_bytes

if TYPE_CHECKING:
    from headcam.pipelines.status import JobStatus

CpusOption = Annotated[int, Option(help="CPUs on each node.")]
MemoryOption = Annotated[
    float | None, Option(help="Memory on each node.", show_default="2 + 0.5 a CPU + 16 a GPU")
]
MinutesOption = Annotated[int, Option(help="The time limit, at which the job requeues.")]
PartitionOption = Annotated[str | None, Option(help="The SLURM partition.")]
AccountOption = Annotated[str | None, Option(help="The account to charge.")]
SbatchOption = Annotated[
    list[str] | None, Option(metavar="NAME=VALUE", help="Any other sbatch option. Can be repeated.")
]


def pairs(options: list[str] | None) -> dict[str, str]:
    return dict(option.lstrip("-").partition("=")[::2] for option in options or ())


def status(workspace: WorkspaceOption = "workspace", as_json: JsonOption = False) -> None:
    """Show each stage's done, failed and remaining work."""
    with clear_errors(as_json):
        jobs = headcam.workspace_status(workspace)
    lines = [line for job in jobs for line in _describe_job(job, workspace)]
    nothing = [f"No run is on record in {short(workspace)}. Start one with `headcam shards`."]
    report(as_json, {"jobs": [asdict(job) for job in jobs]}, lines or nothing)


def _describe_job(job: "JobStatus", workspace: str) -> Iterator[str]:
    from headcam.jobs.progress import format_amount

    yield f"{job.job}: {job.state}" + "; run its command again to go on" * (job.state == "stopped")
    yield f"  {'':10}{'done':>12}{'failed':>12}{'remaining':>12}"
    for tally in job.stages:
        amounts = (
            format_amount(x, tally.measure) for x in (tally.done, tally.failed, tally.remaining)
        )
        yield f"  {tally.stage:10}{''.join(f'{amount:>12}' for amount in amounts)}  {tally.measure}"
    if any(tally.failed for tally in job.stages):
        yield f"  The failures are listed in {short(Path(workspace, 'problems.csv'))}."


def clean(
    workspace: WorkspaceOption = "workspace",
    shards: Annotated[bool, Option("--shards", help="Remove shard sets too.")] = False,
    yes: YesOption = False,
    dry_run: DryRunOption = False,
    as_json: JsonOption = False,
) -> None:
    """Free what can be made again from the videos: stored frames, and leftovers of stopped runs."""
    with clear_errors(as_json):
        plan = headcam.plan_clean(workspace, shards)
        for removal in plan.removals:
            typer.echo(
                f"To remove: {removal.what}, {format_bytes(removal.size_bytes)}", err=as_json
            )
        for kept in plan.kept:
            typer.echo(f"To keep: {kept}", err=as_json)
        removes = bool(plan.removals) and not dry_run and confirmed(yes)
        if removes:
            plan.carry_out()
    size = sum(removal.size_bytes for removal in plan.removals)
    ending = (
        "Nothing was removed. Add --yes to remove these." if plan.removals else "Nothing to remove."
    )
    removals = [{"what": r.what, "size_bytes": r.size_bytes} for r in plan.removals]
    fields = {"removed": removes, "size_bytes": size, "removals": removals, "kept": plan.kept}
    report(as_json, fields, [f"Freed {format_bytes(size)}." if removes else ending])


def submit(
    context: typer.Context,
    command: Annotated[list[str], Argument(help="A headcam command with its own options.")],
    nodes: Annotated[int, Option(help="Machines.")] = 1,
    cpus: CpusOption = 16,
    gpus: Annotated[int, Option(help="GPUs on each node.")] = 0,
    mem_gb: MemoryOption = None,
    minutes: MinutesOption = 240,
    partition: PartitionOption = None,
    account: AccountOption = None,
    sbatch: SbatchOption = None,
    workspace: Annotated[
        str | None,
        Option("--workspace", "-w", metavar="DIR", help="For logs.", show_default="the command's"),
    ] = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Print the job script and stop.")] = False,
    as_json: JsonOption = False,
) -> None:
    """Run a command under SLURM, on Ray or as ranks over the job's nodes. Pre-emption requeues it.

    Example: headcam submit --nodes 4 --cpus 32 shards data/saycam --dataset saycam --child S
    """
    with clear_errors(as_json):
        from headcam.jobs import slurm

        command = command[command[0] == "headcam" :]
        options = _parse(context, command)
        if workspace and options.get("workspace") == "workspace":
            command = [*command, "-w", workspace]
        spread: Spread = "ray" if options.get("engine", "local") != "local" else "none"
        if command[0] == "train":
            spread, workspace = "ranks", workspace or options["out"]
            _check_training(options, nodes * max(gpus, 1))
        workspace = workspace or options.get("workspace") or "workspace"
        if nodes > 1 and spread == "none":
            raise UsageError(f"This `{command[0]}` would use only one node. Drop --nodes.")
        extra = pairs(sbatch)
        allocation = slurm.Allocation(nodes, cpus, gpus, mem_gb, minutes, partition, account, extra)
        if dry_run:
            script = slurm.job_script(command, allocation, workspace)
            report(as_json, {"script": script}, script.splitlines())
            return
        job = slurm.submit(command, allocation, workspace, spread)
    follow = f"tail -F {short(job.log)}"
    next_step = f"Next: {f'headcam status -w {short(workspace)}' if spread == 'ray' else follow}"
    report(as_json, asdict(job), [f"Submitted job {job.job_id}. Log: {short(job.log)}", next_step])


def _check_training(options: dict[str, Any], ranks: int) -> None:
    config = checked_config(options)
    from headcam.training.data import require_readable

    shards = training_sets(options)
    stream = headcam.FrameStream(shards, config.global_batch, rank=0, world_size=ranks)
    require_readable(stream.sets, config.codebook())


def _parse(context: typer.Context, command: list[str]) -> dict[str, Any]:
    """The command's options. A typing error shows now, not after hours in the queue."""
    root = context.find_root()
    commands = {name: c for name, c in root.command.commands.items() if name != "submit"}  # type: ignore[attr-defined]
    if not command or command[0] not in commands:
        raise UsageError(f"Give a command to submit, one of: {', '.join(commands)}.")
    found, arguments = commands[command[0]], command[1:]
    if arguments and arguments[0] in getattr(found, "commands", ()):  # as in `tasks build`
        found, arguments = found.commands[arguments[0]], arguments[1:]
    return dict(found.make_context(command[0], arguments, parent=root).params)

"""The `headcam` command. Heavy libraries load only in the command that needs them."""

from typing import Annotated

import typer

import headcam
from headcam.cli import shards

app = typer.Typer(
    help=headcam.__doc__,
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,  # rich would triple the time that --help takes
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
for command in (shards.demo, shards.shards, shards.verify):
    app.command()(command)


def _print_version(asked: bool) -> None:
    if asked:
        typer.echo(f"headcam {headcam.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", help="Show the version.", callback=_print_version)
    ] = False,
) -> None:
    pass


def main() -> None:
    app(prog_name="headcam")

import os
import pty
import subprocess
import sys
from contextlib import suppress

import pytest

from headcam import ShardSet
from tests.helpers import HEADCAM, cli, cli_json
from tests.videos import rgb


def test_help_loads_no_heavy_library():
    report = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "headcam", "--help"],
        capture_output=True,
        text=True,
    )
    loaded = {line.split("|")[-1].strip() for line in report.stderr.splitlines()}
    assert "shards" in report.stdout and "typer" in loaded
    assert not loaded & {"av", "numpy", "pyarrow", "ray", "torch", "fsspec", "rich"}


def test_json_goes_to_standard_output_and_progress_does_not(three_videos, workspace):
    arguments = ("shards", three_videos, "--dataset", "folder", "-w", workspace, "--name", "mine")
    summary = cli_json(*arguments, "--fps", 1, "--short-side", 32)
    assert (summary["frames"], summary["videos"], summary["problems"]) == (30, 3, [])
    assert rgb(ShardSet(workspace / "shards" / "mine")[0].jpg).shape == (32, 56, 3)


def test_a_terminal_gets_a_bar_with_hours_speed_and_time_left(three_videos, workspace):
    ours, theirs = pty.openpty()
    command = [*HEADCAM, "shards", three_videos, "--dataset", "folder", "-w", workspace]
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "100"}
    with subprocess.Popen(command, stderr=theirs, stdout=subprocess.DEVNULL, env=environment):
        os.close(theirs)
        shown = b""
        with suppress(OSError):
            while chunk := os.read(ours, 4096):
                shown += chunk
    assert all(text in shown.decode() for text in ("━", "hours of video", "× real time", " left"))


@pytest.mark.parametrize(
    ("options", "status", "words"),
    [
        ("--dataset saycam --child X", 2, "Unknown child"),
        ("--dataset folder --child S", 2, "--dataset saycam"),
        ("--dataset imagenet", 2, "saycam"),
        ("--dataset folder --fps 0", 2, "--fps"),
        ("--dataset folder --fps nan", 2, "--fps"),
        ("--dataset folder --hours -1", 2, "--hours"),
        ("--dataset folder --quality 101", 2, "from 1 to 100"),
        ("--dataset folder --workers 0", 2, "--workers"),
        ("--dataset folder --name ../up", 2, "--name"),
        ("--dataset saycam", 1, "--dataset folder"),
        ("--dataset folder --orientation absent.csv", 1, "absent.csv"),
    ],
)
def test_a_wrong_call_is_refused_before_any_work(three_videos, workspace, options, status, words):
    result = cli("shards", three_videos, "-w", workspace, *options.split(), expect=status)
    assert words in result.stderr
    assert not workspace.exists()


def test_an_unwritable_workspace_is_a_clear_error(three_videos):
    result = cli_json("shards", three_videos, "--dataset", "folder", "-w", "/proc/none/w", expect=1)
    assert "Cannot write /proc/none/w" in result["error"]


def test_demo(tmp_path):
    output = cli("demo", cwd=tmp_path).stdout
    assert "Verified demo/workspace/shards/S: 180 frames" in output
    frames = ShardSet(tmp_path / "demo" / "workspace" / "shards" / "S")
    for video in frames.videos:  # the walls are light and the floor is dark
        picture = rgb(frames.at(video, 0).jpg)
        assert picture[:40].mean() > picture[-40:].mean() + 30
    for suggestion in output.partition("Things to try:\n")[2].splitlines()[:2]:
        subprocess.run(suggestion, shell=True, check=True, cwd=tmp_path)

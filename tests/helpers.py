import csv
import hashlib
import json
import subprocess
import sys
from dataclasses import replace

from headcam import FrameSettings, ShardSet, Source, make_shards
from headcam.schemas.videos import Recording, Video
from headcam.video.frames import SpanFrames
from headcam.video.probe import probe_video

HEADCAM = [sys.executable, "-m", "headcam"]


def probed(path, **recording):
    with path.open("rb") as file:
        probe = probe_video(file, "")
    return Video(replace(Recording(path.name, "folder", path.name), **recording), probe)


def frames_of(path, turned=False, read=iter, **settings):
    """The frames that extraction stores, without workers or a workspace."""
    video = probed(path, turned=turned)
    with path.open("rb") as file:
        spans = [SpanFrames(file, video, s, FrameSettings(**settings)) for s in video.probe.spans]
        return [frame for span in spans for frame in read(span)]


def shard(videos, workspace, dataset="folder", source=None, **options):
    options = {"progress": False, "workers": 1} | options
    return make_shards(Source(videos, dataset, **source or {}), workspace, **options)


def by_video(summary):
    """Each video's samples in time order."""
    frames = ShardSet(summary.path)
    return {video: list(frames.of_video(video)) for video in frames.videos}


def digests(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {str(p.relative_to(folder)): hashlib.sha256(p.read_bytes()).hexdigest() for p in files}


def problems_csv(workspace):
    with (workspace / "problems.csv").open(newline="") as file:
        return {row["video"]: row["problem"] for row in csv.DictReader(file)}


def cli(*arguments, expect=0, **options):
    result = subprocess.run(
        [*HEADCAM, *map(str, arguments)], capture_output=True, text=True, timeout=240, **options
    )
    assert "Traceback" not in result.stderr, result.stderr
    assert result.returncode == expect, result.stdout + result.stderr
    return result


def cli_json(*arguments, **options):
    return json.loads(cli(*arguments, "--json", **options).stdout)

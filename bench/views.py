"""Packing beside copying and decoding, the cost of the quality measures, and a large report."""

import shutil
import time
from dataclasses import replace
from pathlib import Path

import numpy as np

from bench.inputs import make_input
from bench.measure import HEADCAM, peak_megabytes, print_table, seconds
from headcam import FrameSettings, ShardSet
from headcam.pipelines.extract import plan_pieces
from headcam.pipelines.footage import stored_footage
from headcam.schemas.quality import Quality
from headcam.schemas.videos import Probe, Recording, Span, Video
from headcam.storage.catalog import Catalog
from headcam.storage.frame_store import FrameStore
from headcam.storage.workspace import Workspace
from headcam.video import frames
from headcam.video.probe import probe_video
from headcam.video.quality import Meter

_FRAMES_IN_A_PIECE = 300


def made_up_workspace(folder: Path, jpgs: list[bytes], videos: int, pieces: int) -> None:
    """SAYCam's shape: minute-long pieces of recordings on many days."""
    shutil.rmtree(folder, ignore_errors=True)
    space, random = Workspace.at(folder), np.random.default_rng(0)
    store, catalog = FrameStore(space), Catalog(space, "/", None)
    spans = tuple(Span(n, n + 1, None, 60.0 * n, 60.0 * n + 60, 1800, 0) for n in range(pieces))
    probe = Probe("", codec="h264", width=640, height=480, duration_s=60.0 * pieces, spans=spans)
    for number in range(videos):
        name, child, age_days = f"{number:04d}", "SAY"[number % 3], 180 + number * 760 // videos
        recording = Recording(f"{child}_{name}.mp4", "saycam", name, child, age_days, turned=True)
        video = Video(recording, replace(probe, content_id=random.bytes(16).hex()))
        catalog.put(video, None)
        for piece in plan_pieces([video], FrameSettings()):
            quality = Quality(int(random.integers(200)), 40, random.uniform(0.1, 0.5), False)
            with store.new_unit([piece.name]) as writer:
                for frame in range(_FRAMES_IN_A_PIECE):
                    jpg = jpgs[(number * 31 + frame) % len(jpgs)]
                    writer.add_frame(piece.span.start_s + frame / 5, jpg, quality)
                writer.end_piece(piece.name, video.probe.content_id, [])
    catalog.save()
    store.pieces()


def measuring_share(videos: list[Path]) -> float:
    """Of the time that extraction takes, with the caches as it leaves them."""
    spent = [0.0]

    class TimedMeter(Meter):
        def __call__(self, grey):
            started = time.perf_counter()
            quality = super().__call__(grey)
            spent[0] += time.perf_counter() - started
            return quality

    frames.Meter, total = TimedMeter, 0.0
    for path in videos:
        with path.open("rb") as file:
            video = Video(Recording("", "saycam", "", turned=True), probe_video(file, ""))
            started = time.perf_counter()
            for span in video.probe.spans:
                list(frames.SpanFrames(file, video, span, FrameSettings()))
            total += time.perf_counter() - started
    frames.Meter = Meter
    return spent[0] / (total - spent[0])


def packing(folder: Path, decode_s_per_frame: float) -> list[str]:
    """Both end with their bytes on the disk, and start from the page cache."""
    pack, made = [*HEADCAM, "pack", "-w", folder, "--name", "all"], folder / "shards" / "all"
    count = sum(piece.frames for f in stored_footage(Workspace.at(folder)) for piece in f.pieces)
    times = []
    for command in (pack, ["cp", "-r", "--reflink=never", made, folder / "copy"]):
        cached_s, started = seconds(command), time.perf_counter()
        seconds(["true"])  # which syncs first
        times.append((cached_s, cached_s + time.perf_counter() - started))
    size = sum(path.stat().st_size for path in made.iterdir())
    shutil.rmtree(made)
    driver, worker = peak_megabytes(pack)
    (pack_s, pack_synced_s), (copy_s, copy_synced_s) = times
    return [
        f"{count:,}, {size / 1e9:.1f} GB",
        f"{pack_s:.1f} s",
        f"{copy_s / pack_s:.2f}",
        f"{copy_synced_s / pack_synced_s:.2f}",
        f"{decode_s_per_frame * count / pack_s:.0f}",
        f"{driver:.0f} and {worker:.0f} MB",
    ]


def run(footage: Path, cache: Path) -> None:
    saycam, out = make_input("saycam", footage, cache), cache / "out"
    shutil.rmtree(out, ignore_errors=True)
    decode_s = seconds([*HEADCAM, "shards", saycam, "--dataset", "saycam", "-w", out])
    decoded = ShardSet(out / "shards" / "saycam")
    jpgs, per_frame_s = [decoded[n].jpg for n in range(1000)], decode_s / len(decoded)
    shutil.rmtree(out / "shards")
    rows = [packing(out, per_frame_s)]
    for videos in (20, 200):
        made_up_workspace(out, jpgs, videos, 5)
        rows.append(packing(out, per_frame_s))
    header = [
        "Frames",
        "Pack",
        "Speed ÷ `cp`",
        "the same, synced",
        "Speed ÷ decoding",
        "Driver and worker",
    ]
    print_table("Packing", header, rows)

    inputs = {"saycam": 1, "clips": 60}
    shares = [
        [name, f"{measuring_share(sorted(make_input(name, footage, cache).iterdir())[:count]):.1%}"]
        for name, count in inputs.items()
    ]
    print_table("Quality measures", ["Input", "Added to extraction"], shares)

    made_up_workspace(out, jpgs, 2000, 1)
    first_s, again_s = (seconds([*HEADCAM, "report", "-w", out]) for _ in range(2))
    size = f"{(out / 'report.html').stat().st_size / 1e6:.0f} MB"
    print_table(
        "Report",
        ["Videos", "First", "Again", "Page"],
        [["2,000", f"{first_s:.1f} s", f"{again_s:.1f} s", size]],
    )
    shutil.copy(out / "report.html", cache)
    shutil.rmtree(out)

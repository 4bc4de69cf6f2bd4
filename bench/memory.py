"""Peak memory: a worker on a two-hour video, and the driver on nine million frames."""

import shutil
import sys
import time
from pathlib import Path

from bench.inputs import make_reel, repeat_reel
from bench.measure import HEADCAM, peak_megabytes, print_table
from headcam import ShardSet
from headcam.jobs.runner import Runner
from headcam.pipelines.pack import Part, pack_shards
from headcam.schemas.quality import Quality
from headcam.schemas.videos import Probe, Recording, Video
from headcam.storage.folders import folder_at
from headcam.storage.frame_store import FrameStore
from headcam.storage.workspace import Workspace

FRAMES_IN_UNIT, UNITS_IN_VIDEO = 300, 15


def pack_many(folder: Path, frames: int) -> None:
    """Store, pack and open a set of SAYCam's shape. Pictures are eight bytes, to fit any disk."""
    store, parts = FrameStore(Workspace(folder)), []
    for unit in range(frames // FRAMES_IN_UNIT):
        number, part = divmod(unit, UNITS_IN_VIDEO)
        name = f"S_20200101_0600_{number:04d}"
        recording = Recording(f"{name}.mp4", "saycam", name, "S", 183)
        with store.new_unit([str(unit)]) as writer:
            for frame in range(part * FRAMES_IN_UNIT, (part + 1) * FRAMES_IN_UNIT):
                writer.add_frame(frame / 5, b"picture!", Quality(128, 50, 0.3, False))
            writer.end_piece(str(unit), f"{number:016x}", [])
        parts += [Part(Video(recording, Probe("", f"{number:016x}")), [])] * (part == 0)
        parts[-1].pieces.append(writer.pieces[0])
    started = time.perf_counter()
    with Runner(progress=False) as runner:
        pack_shards(parts, store, folder_at(folder / "S"), {"seed": 0}, runner)
    packed = time.perf_counter()
    shards = ShardSet(folder / "S")
    opened = time.perf_counter()
    assert len(shards) == frames and shards[shards[-1].key] == shards[-1]
    assert shards.at("S_20200101_0600_0001.mp4", 3.0).meta["time_s"] == 3.0
    (folder / "times").write_text(f"{packed - started:.1f} {opened - packed:.1f}")


def run(footage: Path, cache: Path) -> None:
    out, long = cache / "out", cache / "two-hours" / "S_20200101_0600_01.mp4"
    if not long.exists():
        long.parent.mkdir()
        repeat_reel(make_reel("saycam", footage, cache), long, 7200)
    shutil.rmtree(out, ignore_errors=True)
    driver, worker = peak_megabytes([*HEADCAM, "shards", long, "--dataset", "saycam", "-w", out])
    rows = [["one two-hour video", f"{driver:.0f}", f"{worker:.0f}", "", ""]]
    for frames in (900_000, 9_000_000):
        shutil.rmtree(out)
        driver, worker = peak_megabytes([sys.executable, "-m", "bench.memory", out, frames])
        times = (out / "times").read_text().split()
        rows.append([f"{frames:,} frames", f"{driver:.0f}", f"{worker:.0f}", *times])
    shutil.rmtree(out)
    print_table("memory", ["Job", "Driver, MB", "Worker, MB", "Pack, s", "Open, s"], rows)


if __name__ == "__main__":
    pack_many(Path(sys.argv[1]), int(sys.argv[2]))

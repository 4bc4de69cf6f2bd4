"""Run the benchmarks on an otherwise idle Linux machine, and print Markdown tables."""

import argparse
import shutil
import subprocess
from pathlib import Path

from bench import jobs, memory, shards
from bench.inputs import INPUTS
from bench.measure import machine
from bench.peers import PEERS

SUITES = ("shards", "memory", "jobs")

parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
parser.add_argument("--footage", type=Path, required=True, help="a folder of real .mp4 files")
parser.add_argument("--cache", type=Path, default=Path(__file__).parent / "cache")
parser.add_argument("--suite", action="append", choices=SUITES)
parser.add_argument("--input", action="append", choices=list(INPUTS))
parser.add_argument("--peer", action="append", choices=PEERS)
parser.add_argument("--rounds", type=int, default=1, help="report the median of this many")
options = parser.parse_args()

if not (ffmpeg := shutil.which("ffmpeg")):
    raise SystemExit(
        "Put a recent ffmpeg on PATH, with its shared libraries, such as conda-forge's."
    )

version = subprocess.check_output([ffmpeg, "-version"], text=True).split()[2]
print(f"{machine()}, ffmpeg {version}")
suites = options.suite or SUITES
if "shards" in suites:
    shards.run(options.footage, options.cache, options.input, options.peer, options.rounds)
if "jobs" in suites:
    jobs.run(options.footage, options.cache)
if "memory" in suites:
    memory.run(options.footage, options.cache)

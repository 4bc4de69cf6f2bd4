"""Timing, memory and tables for the benchmarks."""

import os
import platform
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil

HEADCAM = [sys.executable, "-m", "headcam"]


def seconds(command, **options) -> float:
    os.sync()  # the run before must not leave its writing to this one
    started = time.perf_counter()
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    if result.returncode:
        raise SystemExit(f"{' '.join(map(str, command))} failed:\n{result.stderr[-3000:]}")
    return time.perf_counter() - started


def peak_megabytes(command, **options) -> tuple[float, float]:
    """The peak resident memory of the command's own process, and of its largest child."""
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    process, peaks = psutil.Popen(list(map(str, command)), **quiet, **options), {}
    while process.poll() is None:
        with suppress(psutil.Error, OSError, IndexError):
            for member in (process, *process.children()):
                status = Path(f"/proc/{member.pid}/status").read_text()
                peaks[member.pid] = int(status.split("VmHWM:")[1].split()[0]) * 1024 / 1e6
        time.sleep(0.02)
    if process.returncode:
        raise SystemExit(f"{' '.join(map(str, command))} failed")
    return peaks.pop(process.pid), max(peaks.values(), default=0)


def machine() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    model = next((line.split(": ")[1] for line in lines if "model name" in line), "unknown CPU")
    return f"{len(os.sched_getaffinity(0))} cores of {model}, Python {platform.python_version()}"


def print_table(title, header, rows) -> None:
    lines = [header, ["---"] * len(header), *rows]
    print(
        f"\n### {title}\n", *(f"| {' | '.join(map(str, x))} |" for x in lines), sep="\n", flush=True
    )

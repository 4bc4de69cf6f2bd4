"""Run a headcam command, and note the time that it spends in the Python calls behind it."""

import inspect
import sys
import time
from pathlib import Path

import headcam
from headcam.cli.main import main

spent_s, load = 0.0, headcam.__getattr__


def timed(name: str):
    return _counted(found) if inspect.isfunction(found := load(name)) else found


def _counted(function):
    def call(*arguments, **options):
        global spent_s
        started = time.perf_counter()
        try:
            result = function(*arguments, **options)
        finally:
            spent_s += time.perf_counter() - started
        if hasattr(result, "carry_out"):  # a plan
            result.carry_out = _counted(result.carry_out)
        return result

    return call


if __name__ == "__main__":
    headcam.__getattr__, note = timed, Path(sys.argv.pop(1))
    try:
        main()
    finally:
        note.write_text(str(spent_s))

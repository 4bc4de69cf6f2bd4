"""Take the pictures of a stretch of video out of benchmarks that are already built."""

import shutil
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path

from headcam.schemas.videos import Interval
from headcam.storage.atomic import UNFINISHED
from headcam.storage.folders import LocalFolder
from headcam.storage.locks import locked
from headcam.storage.workspace import Workspace
from headcam.task_sets.export import publish
from headcam.task_sets.task_set import TaskSet

Barred = Mapping[str, Sequence[Interval]]
"""By the first 16 digits of a recording's content id."""


def is_barred(barred: Barred, recording: str, time_s: float) -> bool:
    return any(start_s <= time_s <= end_s for start_s, end_s in barred.get(recording, ()))


def writing_benchmarks(workspace: Workspace) -> AbstractContextManager[None]:
    return locked(workspace.bookkeeping / "benchmarks.lock")


def withdraw(workspace: Workspace, barred: Barred) -> int:
    """The number of items that went."""
    if not barred:
        return 0
    with writing_benchmarks(workspace):
        return sum(_withdraw(tasks, barred) for tasks in TaskSet.all_in(workspace))


def _withdraw(tasks: TaskSet, barred: Barred) -> int:
    sources, counts = tasks.sources(), tasks.manifest["items"]
    gone = {
        source.image for source in sources if is_barred(barred, source.recording, source.time_s)
    }
    if not gone:
        return 0
    items = {
        form: {s: [x for x in tasks.items(form, s) if gone.isdisjoint(x["image"])] for s in splits}
        for form, splits in counts.items()
    }
    lost = sum(count - len(items[f][s]) for f in counts for s, count in counts[f].items())
    staging = Path(tasks.folder.parent, f".{tasks.folder.name}.withdrawing{UNFINISHED}")
    LocalFolder(str(staging)).remove()
    shutil.copytree(tasks.folder / "images", staging / "images")
    about = tasks.manifest | {"withdrawn": tasks.manifest["withdrawn"] + lost}
    publish(staging, tasks.folder, items, sources, about)
    return lost

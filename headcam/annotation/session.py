"""What users call: serve, push and pull."""

import sys
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, replace
from functools import partial

from headcam.annotation.private import withdraw_private
from headcam.annotation.push import PushSummary, push_to
from headcam.annotation.reading import labels_in_task, read_label_file
from headcam.annotation.server import Credentials, OwnServer
from headcam.annotation.store import merge_labels
from headcam.annotation.studio import Studio, connect, own_studio
from headcam.annotation.voting import rulings, ties_in
from headcam.schemas.errors import HeadcamError, UsageError, require_extra
from headcam.schemas.labels import Label, StudioSettings
from headcam.schemas.settings import Location, require_range
from headcam.storage.csv_files import write_csv
from headcam.storage.workspace import Workspace

PULL_EVERY_S = 120.0


@dataclass(frozen=True)
class PullSummary:
    path: str
    added: int
    changed: int
    submitted: int
    skipped: int
    """Like `submitted`, of all in the workspace."""
    ties: int


def push_clips(
    workspace: Location = "workspace",
    studio: StudioSettings = StudioSettings(),
    *,
    annotators: int | None = None,
    progress: bool = True,
) -> PushSummary:
    """Add the verified clips that the project lacks. `annotators` people are to label each."""
    space = _with_clips(workspace, annotators)
    with connect(space, studio, partial(_say, progress)) as connected:
        return push_to(connected, space, annotators, progress)


def pull_labels(
    workspace: Location = "workspace",
    studio: StudioSettings = StudioSettings(),
    *,
    file: Location | None = None,
    progress: bool = True,
) -> PullSummary:
    """Bring labels into the workspace, from the server or from an export or a spreadsheet."""
    space = Workspace.existing(workspace)
    if file is not None:
        return _keep(space, read_label_file(file))
    if not studio.url and not (space.labels / "studio").exists():
        raise UsageError(
            f"{space.root} has no Label Studio of its own. "
            "Run `headcam label serve` first, or give --url or --from."
        )
    with connect(space, studio, partial(_say, progress)) as connected:
        return _pull(connected, space)


def serve_labelling(
    workspace: Location = "workspace",
    *,
    port: int | None = None,
    annotators: int | None = None,
    on_ready: Callable[[PushSummary, Credentials], None] = lambda pushed, credentials: None,
    progress: bool = True,
) -> PullSummary:
    """Start Label Studio and push. Then pull now and then, and once more on KeyboardInterrupt."""
    space = _with_clips(workspace, annotators)
    require_range("--port", 1 if port is None else port, 1, 65_535)
    require_extra("label")
    with OwnServer(space).run(port, partial(_say, progress)) as (credentials, require_alive):
        studio = own_studio(credentials, StudioSettings())
        with studio.errors():
            _pull(studio, space)  # what a killed run left
            pushed = push_to(studio, space, annotators, progress)
        began_at = time.monotonic()
        try:
            on_ready(pushed, credentials)
            while True:
                # A large project takes long to pull, and the server is for the people.
                time.sleep(max(PULL_EVERY_S, 10 * (time.monotonic() - began_at)))
                require_alive()
                began_at = time.monotonic()
                try:
                    with studio.errors():
                        _pull(studio, space)
                except HeadcamError as error:  # people are at work, so the server stays up
                    _say(True, f"Labels were not pulled: {error}")
        except KeyboardInterrupt:
            with studio.errors():
                return _pull(studio, space)


def _with_clips(workspace: Location, annotators: int | None) -> Workspace:
    require_range("--annotators", 1 if annotators is None else annotators, 1, 100)
    space = Workspace.existing(workspace)
    if not space.candidates.exists():
        raise HeadcamError(f"{space.root} has no clips. Run `headcam mine` first.")
    return space


def _say(progress: bool, message: str) -> None:
    if progress:
        print(message, file=sys.stderr, flush=True)


def _pull(studio: Studio, space: Workspace) -> PullSummary:
    if not studio.project and not studio.is_own:
        raise HeadcamError(f"{studio.url} has no project {studio.title!r}. Check --project.")
    authors = {user["id"]: user["email"] for user in studio.call("GET", "users/")}
    labels, tasks = [], set()
    for task in studio.tasks(annotations=True):
        if studio.project and "clip_id" in task["data"]:
            tasks.add(name := f"{studio.project['created_at']}/{task['id']}")
            labels += [replace(x, task=name) for x in labels_in_task(task, authors, studio.url)]
    return _keep(space, labels, tasks)


def _keep(
    space: Workspace, news: Iterable[Label], whole_tasks: Collection[str] = ()
) -> PullSummary:
    added, changed, labels = merge_labels(space, news, whole_tasks)
    withdraw_private(space)
    ties = [(t.clip_id, t.question, " / ".join(t.answers)) for t in ties_in(rulings(labels))]
    write_csv(space.labels / "ties.csv", ("clip_id", "question", "answers"), ties)
    counts = Counter(label.status for label in labels)
    return PullSummary(
        str(space.label_table), added, changed, counts["submitted"], counts["skipped"], len(ties)
    )

"""A job is one run of a pipeline in a workspace. Runs of the same job take turns."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

from headcam.jobs.runner import Runner
from headcam.jobs.tally import save_ending
from headcam.schemas.errors import HeadcamError
from headcam.schemas.settings import EngineName
from headcam.storage.folders import Folder, LocalFolder
from headcam.storage.locks import is_held, locked
from headcam.storage.workspace import Workspace


@contextmanager
def open_job(
    workspace: Workspace,
    job: str,
    inputs: Sequence[Folder],
    engine: EngineName | None,
    workers: int | None,
    progress: bool,
) -> Iterator[Runner]:
    """`inputs` are the folders, besides the workspace, that every worker has to see."""
    tallies = workspace.job_tallies(job)
    runner = Runner(engine, workers, progress, tallies, [LocalFolder(str(tallies.parent)), *inputs])
    waiting = f"Another run of {job} is active in {workspace.root}. Waiting for it."
    with locked(workspace.job_lock(job), lambda: runner.say(waiting)):
        try:
            with runner:
                yield runner
        except BaseException:
            with suppress(HeadcamError):  # the disk may be full
                save_ending(tallies, finished=False)
            raise
        save_ending(tallies, finished=True)
        # Listed first: whoever was writing one of these then would still hold a lock now.
        leftovers = workspace.unfinished_files()
        if leftovers and active_jobs(workspace) == [job]:
            for path in leftovers:
                path.unlink(missing_ok=True)


def active_jobs(workspace: Workspace) -> list[str]:
    return [job for job in workspace.jobs() if is_held(workspace.job_lock(job))]

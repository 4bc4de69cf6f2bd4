"""What each job of a workspace has done, failed at and has left."""

from dataclasses import dataclass
from typing import Literal

from headcam.jobs.tally import Tally, read_tallies
from headcam.schemas.settings import Location
from headcam.storage.locks import is_held
from headcam.storage.workspace import Workspace


@dataclass(frozen=True)
class JobStatus:
    job: str
    state: Literal["running", "stopped", "finished"]
    stages: list[Tally]


def workspace_status(workspace: Location = "workspace") -> list[JobStatus]:
    space, jobs = Workspace.existing(workspace), []
    for job in space.jobs():
        finished, stages = read_tallies(space.job_tallies(job))
        if is_held(space.job_lock(job)):
            jobs.append(JobStatus(job, "running", stages))
        else:
            jobs.append(JobStatus(job, "finished" if finished else "stopped", stages))
    return jobs

"""What runs on each node of a SLURM job. The first also heads Ray and runs the command."""

import json
import os
import re
import secrets
import signal
import subprocess
import sys
import time
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from pathlib import Path

import submitit

from headcam import privacy
from headcam.jobs.local import usable_cores
from headcam.schemas.errors import HeadcamError

_POLL_S = 0.5
_GRACE_S = 5  # the job must still requeue itself before SLURM kills it


@dataclass
class SlurmTask:
    command: list[str]
    folder: str
    ray: bool
    _process: "subprocess.Popen[bytes] | None" = None

    def __call__(self) -> None:
        job = submitit.JobEnvironment()
        os.chdir(self.folder)
        signal.signal(signal.SIGTERM, lambda *_: _requeue_or_end(job.job_id))
        # A requeued job keeps its id, and must not find the head of its last life.
        life = f"{job.job_id}_{os.environ.get('SLURM_RESTART_COUNT', 0)}"
        meeting = _Meeting(
            job.paths.folder / f"{life}_head.json", job.paths.folder / f"{life}_over"
        )
        cpus = int(os.environ.get("SLURM_CPUS_PER_TASK") or usable_cores())
        try:
            with ExitStack() as stack:
                if job.global_rank == 0:
                    peer = _address_of(job.hostnames[-1]) if job.num_nodes > 1 else None
                    self._lead(stack, meeting, cpus, peer)
                elif self.ray:
                    _follow(stack, meeting, cpus)
        except HeadcamError as error:
            sys.exit(f"Error: {error}")

    def _lead(self, stack: ExitStack, meeting: "_Meeting", cpus: int, peer: str | None) -> None:
        stack.callback(meeting.end)
        environment = dict(os.environ)
        if self.ray:
            from headcam.jobs.ray_node import RayNode

            token = secrets.token_hex(32)
            head = RayNode(cpus, token, peer)
            stack.callback(head.stop)
            address = head.address()
            meeting.announce(address, token)
            environment |= privacy.ray_client(token, not peer) | {"RAY_ADDRESS": address}
        stack.callback(self._stop_command)
        self._process = subprocess.Popen(
            [sys.executable, "-m", "headcam", *self.command],
            env=environment,
            preexec_fn=lambda: _ignore(signal.SIGUSR2),  # that one is for us
        )
        while self._process.poll() is None:  # `wait` holds a lock that signal handlers need
            time.sleep(_POLL_S)
        if self._process.returncode:
            time.sleep(2)  # if a signal to the whole job ended it, ours is about to arrive
            sys.exit(max(self._process.returncode, 1))

    def _stop_command(self) -> None:
        if self._process:
            self._process.terminate()
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(_GRACE_S)
            self._process.kill()  # it resumes from that too

    def checkpoint(self) -> submitit.helpers.DelayedSubmission:
        """submitit calls this before it requeues. Every command resumes by being run again."""
        _ignore(signal.SIGTERM, signal.SIGUSR2)
        self._stop_command()
        return submitit.helpers.DelayedSubmission(replace(self, _process=None))


@dataclass(frozen=True)
class _Meeting:
    """Two files through which the nodes of a job learn where the head is, and that it is done."""

    head: Path
    over: Path

    def announce(self, address: str, token: str) -> None:
        temporary = self.head.with_suffix(".new")
        temporary.touch(mode=0o600)
        temporary.write_text(json.dumps([address, token]))
        temporary.replace(self.head)

    def end(self) -> None:
        self.over.touch()
        self.head.unlink(missing_ok=True)

    def is_over(self) -> bool:
        return self.over.name in os.listdir(self.over.parent)  # NFS caches "no such file"


def _follow(stack: ExitStack, meeting: _Meeting, cpus: int) -> None:
    from headcam.jobs.ray_node import RayNode

    node = None
    while not meeting.is_over():
        if not node:
            with suppress(FileNotFoundError):
                address, token = json.loads(meeting.head.read_text())
                node = RayNode(cpus, token, address.rpartition(":")[0].strip("[]"), address)
                stack.callback(node.stop)
        time.sleep(_POLL_S if not node else 4 * _POLL_S)


def _address_of(node: str) -> str:
    details = subprocess.run(["scontrol", "show", "node", node], capture_output=True, text=True)
    match = re.search(r"\bNodeAddr=(\S+)", details.stdout)
    return match[1] if match else node


def _ignore(*signals: signal.Signals) -> None:
    """SLURM signals every process of a job, more than once. `scontrol` must live through that."""
    for number in signals:
        signal.signal(number, signal.SIG_IGN)


def _requeue_or_end(job_id: str) -> None:
    """SIGTERM means `scancel` or pre-emption, of which most clusters give no other sign."""
    _ignore(signal.SIGTERM)
    job = subprocess.run(["scontrol", "show", "job", job_id], capture_output=True, text=True)
    if re.search(r"\bPreemptTime=\d", job.stdout) and "JobState=RUNNING" in job.stdout:
        signal.raise_signal(signal.SIGUSR2)  # submitit's handler requeues
    else:
        sys.exit(128 + signal.SIGTERM)

"""What runs on each node of a SLURM job: Ray, the ranks of a training run, or the command alone."""

import json
import os
import re
import secrets
import signal
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, replace
from pathlib import Path

import psutil
import submitit

from headcam import privacy
from headcam.jobs.local import usable_cores
from headcam.jobs.ranks import CHECKPOINT_GRACE_S, Copies, file_rendezvous, rank_environments
from headcam.schemas.errors import HeadcamError
from headcam.schemas.settings import Spread

_POLL_S = 0.5
# How long a command gets to stop. The job must still requeue itself before SLURM kills it.
_GRACE_S = 5


@dataclass
class SlurmTask:
    command: list[str]
    folder: str
    spread: Spread
    gpus: int
    _copies: Copies | None = None

    def __call__(self) -> None:
        job = submitit.JobEnvironment()
        os.chdir(self.folder)
        signal.signal(signal.SIGTERM, lambda *_: self._on_sigterm(job))
        # A requeued job keeps its id, and must not find the head of its last life.
        life = f"{job.job_id}_{os.environ.get('SLURM_RESTART_COUNT', 0)}"
        meeting = _Meeting(
            job.paths.folder / f"{life}_head.json", job.paths.folder / f"{life}_over"
        )
        cpus = int(os.environ.get("SLURM_CPUS_PER_TASK") or usable_cores())
        leads = job.global_rank == 0
        peer = _address_of(job.hostnames[-1 if leads else 0]) if job.num_nodes > 1 else None
        try:
            with ExitStack() as stack:
                if leads:
                    stack.callback(meeting.end)
                if self.spread == "ranks":
                    self._run(_ranks(stack, meeting, job, max(self.gpus, 1), cpus, peer))
                elif leads:
                    uses_ray = self.spread == "ray"
                    self._run([_head_ray(stack, meeting, cpus, peer) if uses_ray else {}])
                elif self.spread == "ray":
                    _follow(stack, meeting, cpus)
        except HeadcamError as error:
            sys.exit(f"Error: {error}")

    def _run(self, environments: list[dict[str, str]]) -> None:
        self._copies = Copies(CHECKPOINT_GRACE_S if self.spread == "ranks" else _GRACE_S)
        with closing(self._copies):
            if status := self._copies.run(self.command, environments):
                time.sleep(2)  # if a signal to the whole job ended it, ours is about to arrive
                sys.exit(status)

    def _on_sigterm(self, job: submitit.JobEnvironment) -> None:
        """It means `scancel` or pre-emption, of which most clusters give no other sign."""
        _ignore(signal.SIGTERM)
        state = _show("job", job.job_id)
        if state.get("PreemptTime", "")[:1].isdigit() and state.get("JobState") == "RUNNING":
            signal.raise_signal(signal.Signals[f"SIG{job.USR_SIG}"])  # submitit's handler requeues
        else:
            sys.exit(128 + signal.SIGTERM)

    def checkpoint(self) -> submitit.helpers.DelayedSubmission:
        """submitit calls this before it requeues. Every command resumes by being run again."""
        _ignore(signal.SIGTERM, signal.SIGUSR2)
        if self._copies:
            self._copies.close()
        return submitit.helpers.DelayedSubmission(replace(self, _copies=None))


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

    def wait_for_head(self) -> list[str] | None:
        """Its address and token, or None if the job is over first."""
        while not self.is_over():
            with suppress(FileNotFoundError):
                return list(json.loads(self.head.read_text()))
            time.sleep(_POLL_S)
        return None

    def end(self) -> None:
        self.over.touch()
        self.head.unlink(missing_ok=True)

    def is_over(self) -> bool:
        return self.over.name in os.listdir(self.over.parent)  # NFS caches "no such file"


def _head_ray(stack: ExitStack, meeting: _Meeting, cpus: int, peer: str | None) -> dict[str, str]:
    from headcam.jobs.ray_node import RayNode

    token = secrets.token_hex(32)
    head = RayNode(cpus, token, peer)
    stack.callback(head.stop)
    address = head.address()
    meeting.announce(address, token)
    return privacy.ray_client(token, not peer) | {"RAY_ADDRESS": address}


def _follow(stack: ExitStack, meeting: _Meeting, cpus: int) -> None:
    from headcam.jobs.ray_node import RayNode

    if head := meeting.wait_for_head():
        address, token = head
        stack.callback(RayNode(cpus, token, address.rpartition(":")[0].strip("[]"), address).stop)
    while not meeting.is_over():
        time.sleep(4 * _POLL_S)


def _ranks(
    stack: ExitStack,
    meeting: _Meeting,
    job: submitit.JobEnvironment,
    count: int,
    cpus: int,
    peer: str | None,
) -> list[dict[str, str]]:
    if not peer:
        return rank_environments(stack.enter_context(file_rendezvous()), count, cpus)
    address, interface = _route_to(peer)
    os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
    if job.global_rank == 0:
        with socket.create_server((address, 0)) as free:
            meeting.announce(f"tcp://{address}:{free.getsockname()[1]}", "")
    if not (head := meeting.wait_for_head()):
        raise HeadcamError("The job's first node has ended. Its log says why.")
    return rank_environments(head[0], count, cpus, job.global_rank, job.num_nodes)


def _route_to(peer: str) -> tuple[str, str]:
    """This node's address and interface on the way to another. No packet is sent."""
    with socket.socket(type=socket.SOCK_DGRAM) as probe:
        probe.connect((peer, 9))
        address = probe.getsockname()[0]
    interfaces = psutil.net_if_addrs().items()
    return address, next(n for n, held in interfaces if any(a.address == address for a in held))


def _show(kind: str, name: str) -> dict[str, str]:
    shown = subprocess.run(["scontrol", "show", kind, name], capture_output=True, text=True)
    return dict(reversed(re.findall(r"(\w+)=(\S+)", shown.stdout)))


def _address_of(node: str) -> str:
    return _show("node", node).get("NodeAddr", node)


def _ignore(*signals: signal.Signals) -> None:
    """SLURM signals every process of a job, more than once. `scontrol` must live through that."""
    for number in signals:
        signal.signal(number, signal.SIG_IGN)

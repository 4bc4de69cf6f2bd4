"""Run a headcam command once for each rank, in processes on this machine."""

import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress

from headcam.jobs.local import usable_cores

CHECKPOINT_GRACE_S = 60
_POLL_S = 0.2


class Copies:
    """`close` stops them, and gives them `grace_s` to save."""

    def __init__(self, grace_s: float) -> None:
        self._grace_s = grace_s
        self._processes: list[subprocess.Popen[bytes]] = []

    def run(self, command: Sequence[str], environments: Sequence[Mapping[str, str]]) -> int:
        """Until all are done, or one has failed. Gives its status."""
        for environment in environments:
            self._processes.append(
                subprocess.Popen(
                    [sys.executable, "-m", "headcam", *command],
                    env={**os.environ, **environment},
                    # SLURM sends it to the whole job, and it is for the process that requeues.
                    preexec_fn=lambda: signal.signal(signal.SIGUSR2, signal.SIG_IGN),
                )
            )
        # `wait` holds a lock that signal handlers need.
        while None in (statuses := [p.poll() for p in self._processes]) and not any(statuses):
            time.sleep(_POLL_S)
        return next((max(status, 1) for status in statuses if status), 0)

    def pass_on(self, number: int, frame: object = None) -> None:
        for process in self._processes:
            process.send_signal(number)

    def close(self) -> None:
        deadline = time.monotonic() + self._grace_s
        self.pass_on(signal.SIGTERM)
        for process in self._processes:
            with suppress(subprocess.TimeoutExpired):
                process.wait(max(deadline - time.monotonic(), 0))
            process.kill()  # it resumes from that too


def rank_environments(
    rendezvous: str, count: int, cpus: int, node: int = 0, nodes: int = 1
) -> list[dict[str, str]]:
    """The variables that torchrun would give each of a node's `count` ranks."""
    shared = {
        "HEADCAM_RENDEZVOUS": rendezvous,
        "WORLD_SIZE": str(count * nodes),
        "LOCAL_WORLD_SIZE": str(count),
        "OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS") or str(max(cpus // count, 1)),
    }
    return [shared | {"RANK": str(node * count + n), "LOCAL_RANK": str(n)} for n in range(count)]


@contextmanager
def file_rendezvous() -> Iterator[str]:
    """For the ranks of one machine. Unlike torchrun's, it opens no port."""
    with tempfile.TemporaryDirectory() as folder:
        yield f"file://{folder}/ranks"


def run_ranks(command: Sequence[str], count: int) -> int:
    with file_rendezvous() as rendezvous, closing(Copies(CHECKPOINT_GRACE_S)) as copies:
        signal.signal(signal.SIGUSR1, copies.pass_on)  # it asks for a checkpoint
        return copies.run(command, rank_environments(rendezvous, count, usable_cores()))

"""How far each stage of a job has got, kept in the workspace for `headcam status`."""

import json
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from headcam.storage.atomic import write_if_changed


@dataclass
class Tally:
    stage: str
    measure: str
    done: float = 0
    failed: float = 0
    remaining: float = 0

    @property
    def total(self) -> float:
        return self.done + self.failed + self.remaining

    def settle(self, amount: float, failed: bool) -> None:
        self.remaining -= amount
        self.failed += amount * failed
        self.done += amount * (not failed)


def read_tallies(path: Path) -> list[Tally]:
    with suppress(FileNotFoundError, ValueError, TypeError):
        return [Tally(**fields) for fields in json.loads(path.read_bytes())]
    return []


def save_tally(path: Path, tally: Tally) -> None:
    """Once a stage has work left, what later stages did before is out of date."""
    tallies = {known.stage: known for known in read_tallies(path)}
    # Sums of floats depend on their order, and a repeat run should rewrite nothing.
    amounts = (abs(round(float(x), 6)) for x in (tally.done, tally.failed, tally.remaining))
    saved = tallies[tally.stage] = Tally(tally.stage, tally.measure, *amounts)
    kept = list(tallies.values())
    if saved.remaining:
        del kept[kept.index(saved) + 1 :]
    write_if_changed(path, json.dumps([asdict(known) for known in kept]).encode())

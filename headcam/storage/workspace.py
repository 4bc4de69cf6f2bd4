"""Where things live in a workspace."""

import os
from dataclasses import dataclass
from pathlib import Path

from headcam.schemas.errors import UsageError
from headcam.schemas.settings import Location


@dataclass(frozen=True)
class Workspace:
    root: Path

    @classmethod
    def at(cls, location: Location) -> "Workspace":
        if "://" in os.fspath(location):
            raise UsageError(
                f"The workspace {location} must be on a mounted file system. "
                "To write shards to a URL, use --out."
            )
        root = Path(os.path.abspath(Path(location).expanduser()))
        if root.is_file():
            raise UsageError(f"The workspace {root} is a file. Give -w a folder.")
        return cls(root)

    @property
    def catalog(self) -> Path:
        return self.root / "catalog.parquet"

    @property
    def problems(self) -> Path:
        return self.root / "problems.csv"

    @property
    def frames(self) -> Path:
        return self.root / "frames"

    @property
    def shards(self) -> Path:
        return self.root / "shards"

    @property
    def bookkeeping(self) -> Path:
        """Locks, tallies and caches. Nothing in it is needed once no run is active."""
        return self.root / ".headcam"

    def job_lock(self, job: str) -> Path:
        return self.bookkeeping / "jobs" / f"{job}.lock"

    def job_tallies(self, job: str) -> Path:
        return self.bookkeeping / "jobs" / f"{job}.json"

"""Which of a workspace's stored frames go into a shard set, and in what order."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, get_args

from headcam.schemas.errors import UsageError
from headcam.schemas.quality import BLURRED, DARK
from headcam.schemas.settings import (
    Dataset,
    Location,
    Recipe,
    Source,
    require_choice,
    require_range,
    require_seed,
)

Order = Literal["shuffled", "time"]
Portion = Literal["frame", "recording", "stretch"]
FILTERS = ("dark", "blank", "blurred", "duplicates")


def parse_ages(text: str) -> tuple[float, float]:
    """From "6:12", ":12" or "18:"."""
    if not (match := re.fullmatch(r"\s*(\d+\.?\d*)?\s*[:-]\s*(\d+\.?\d*)?\s*", text)):
        raise UsageError(f"--age-months is {text!r}. Write it as 6:12, :12 or 18:.")
    return float(match[1] or 0), float(match[2] or math.inf)


@dataclass(frozen=True)
class View:
    child: str | None = None
    dataset: Dataset | None = None
    age_months: tuple[float, float] | None = None
    """From the first age, up to but not with the second."""
    hours: float | None = None
    fraction: float | None = None
    """Of what is left after `hours`. With one seed, a smaller one lies inside a larger."""
    by: Portion | None = None
    """How the last of those two is taken. By default hours by recording, a fraction by frame."""
    fps: float | None = None
    """By default, that of the stored frames."""
    order: Order = "shuffled"
    seed: int = 0
    val: float | None = None
    """The share of recording days that go to a second set, `NAME-val`."""
    drop: Sequence[str] = ()
    """Any of dark, blank, blurred and duplicates."""
    dark_below: float = DARK
    blurred_below: float = BLURRED
    exclude: Sequence[Location] = ()
    ignore_unknown: bool = False
    """Let those lists name videos that are not in the workspace."""
    without_benchmark: Sequence[Location] = ()
    short_side: int | None = None
    quality: int | None = None
    recipe: Recipe | None = None
    """These three choose among frames that are stored in several forms."""

    def __post_init__(self) -> None:
        require_seed(self.seed)
        require_choice("order", self.order, get_args(Order))
        require_choice("--by", self.by or "frame", get_args(Portion))
        require_choice("dataset", self.dataset or "folder", get_args(Dataset)[:-1])
        object.__setattr__(self, "child", Source("", "saycam", self.child, self.hours).child)
        for name, low, high in (("fraction", 1e-6, 1), ("val", 0.001, 0.999), ("fps", 0.001, 1000)):
            require_range(f"--{name}", low if (x := getattr(self, name)) is None else x, low, high)
        require_range("--dark-below", self.dark_below, 0, 255)
        require_range("--blurred-below", self.blurred_below, 0, 10)
        if self.by and not (self.hours or self.fraction):
            raise UsageError("--by goes with --fraction or --hours.")
        if self.age_months and not 0 <= self.age_months[0] < self.age_months[1]:
            raise UsageError("--age-months ends before it starts. Write it as 6:12.")
        for name in ("drop", "exclude", "without_benchmark"):
            if not isinstance(getattr(self, name), list | tuple):
                object.__setattr__(self, name, [getattr(self, name)])
        dropped = {part.strip().lower() for names in self.drop for part in names.split(",")}
        for name in dropped:
            require_choice("filter", name, FILTERS)
        object.__setattr__(self, "drop", [name for name in FILTERS if name in dropped])
        if (self.dark_below != DARK) > ("dark" in dropped):
            raise UsageError("--dark-below goes with --drop dark.")
        if (self.blurred_below != BLURRED) > ("blurred" in dropped):
            raise UsageError("--blurred-below goes with --drop blurred.")

"""What can be asked of an evaluation, and what comes back."""

from dataclasses import dataclass, field
from typing import Any, Literal

EvalDataset = Literal[
    "folders", "labeled-s", "konkle", "konkle-vehicles", "core50",
    "imagenet", "imagenet-ood", "ecoset", "places365"
]  # fmt: skip
Protocol = Literal["validated", "paper"]
Picture = Literal["cam", "attention", "tsne", "neighbours"]


@dataclass(frozen=True)
class Result:
    model: str
    task: str
    protocol: str
    scores: dict[str, float]
    """The first is the main one. All but Fréchet distances are fractions."""
    details: dict[str, Any] = field(default_factory=dict)
    """Counts, and the settings that were chosen."""
    skipped: list[tuple[str, str]] = field(default_factory=list)
    """Files that could not be read, with the cause."""

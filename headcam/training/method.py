"""What the loop needs of a training method."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from pathlib import Path

import torch
from torch import nn

from headcam.shards.stream import Batch

Prepare = Callable[[Batch], list[torch.Tensor]]
"""Runs in the loader's workers. Each tensor has the images along its second axis."""


class Method(nn.Module, ABC):
    """Its `state_dict` holds all that it needs to resume."""

    @abstractmethod
    def forward(self, inputs: list[torch.Tensor]) -> torch.Tensor:
        """The mean loss over some of the step's images."""

    @abstractmethod
    def speed_up(self) -> None:
        """Hand the heavy parts to `torch.compile`."""

    @abstractmethod
    def finish_step(self, step: int) -> dict[str, torch.Tensor]:
        """Called on every rank after the optimiser's step. Gives measures for the log."""

    @abstractmethod
    def export(self, out: Path) -> Path:
        """Write what users take away, and say where."""

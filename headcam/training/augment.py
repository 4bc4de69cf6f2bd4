"""DINO's multi-crop. Crops stay uint8 until they are on the device."""

from dataclasses import dataclass
from typing import Literal, get_args

import numpy as np
import simplejpeg
import torch
from numpy.typing import NDArray

from headcam.schemas.errors import UsageError
from headcam.schemas.images import MEAN, STD
from headcam.schemas.settings import require_choice, require_range
from headcam.shards.chance import uniform
from headcam.shards.stream import Batch
from headcam.training import image_ops
from headcam.training.crop_boxes import DRAWS, crop_boxes

Strength = Literal["paper", "stock"]

# The chance of jitter, and the reach of brightness, contrast, saturation and hue.
_JITTER = {"paper": (0.9, (0.9, 0.9, 0.9, 0.5)), "stock": (0.8, (0.4, 0.4, 0.2, 0.1))}


@dataclass(frozen=True)
class MultiCrop:
    """Turns a `Batch` into uint8 tensors of shape (crops, images, 3, size, size).

    It gives the two global crops, and then the local ones if there are any. A sample's crops
    depend only on its entry in `batch.seeds`.
    """

    strength: Strength = "paper"
    global_size: int = 224
    local_size: int = 96
    local_crops: int = 8
    global_scale: tuple[float, float] = (0.2, 1.0)
    local_scale: tuple[float, float] = (0.05, 0.2)

    def __post_init__(self) -> None:
        require_choice("strength", self.strength, get_args(Strength))
        require_range("global_size", self.global_size, image_ops.SMALLEST_CROP, 2048)
        require_range("local_size", self.local_size, image_ops.SMALLEST_CROP, 2048)
        require_range("local_crops", self.local_crops, 0, 64)
        for scale in (self.global_scale, self.local_scale):
            if not 0 < scale[0] <= scale[1] <= 1:
                raise UsageError(f"A crop's scale is {scale}. Give two rising shares, up to 1.")

    def __call__(self, batch: Batch) -> list[torch.Tensor]:
        kinds = ((2, self.global_size), (self.local_crops, self.local_size))
        arrays = [np.empty((n, len(batch), 3, size, size), np.uint8) for n, size in kinds if n]
        crops = [crop for array in arrays for crop in array]
        sizes = np.array([simplejpeg.decode_jpeg_header(jpg)[:2] for jpg in batch.jpgs])
        for number, edits in enumerate(self.edits(batch.seeds, sizes)):
            columns = image_ops.by_column(simplejpeg.decode_jpeg(batch.jpgs[number]))
            for which, crop in enumerate(crops):
                image_ops.render(columns, edits, which, crop[number])
        return [torch.from_numpy(array) for array in arrays]

    def edits(self, seeds: NDArray[np.uint64], sizes: NDArray[np.int64]) -> NDArray[np.void]:
        """For each picture, given its height and width, the `EDIT` of each crop."""
        crops = 2 + self.local_crops
        chances = uniform(seeds, crops * (DRAWS + 14)).reshape(len(seeds), crops, -1)
        place, amounts, order, rest = np.split(chances, [DRAWS, DRAWS + 4, DRAWS + 8], -1)
        flip, jitter, grey, blur, sigma, solarise = np.moveaxis(rest, -1, 0)
        jitter_chance, reach = _JITTER[self.strength]

        edits = np.empty((len(seeds), crops), image_ops.EDIT)
        edits["box"][:, :2] = crop_boxes(place[:, :2], sizes[:, None], self.global_scale)
        edits["box"][:, 2:] = crop_boxes(place[:, 2:], sizes[:, None], self.local_scale)
        edits["flip"] = flip < 0.5
        edits["jitter"] = jitter < jitter_chance
        edits["order"] = order.argsort()
        edits["amounts"] = (2 * amounts - 1) * reach + (1, 1, 1, 0)
        edits["grey"] = grey < 0.2
        edits["sigma"] = (0.1 + 1.9 * sigma) * (blur < [1.0, 0.1] + [0.5] * self.local_crops)
        edits["solarise"] = (solarise < 0.2) & (np.arange(crops) == 1)
        return edits


def normalise(images: torch.Tensor) -> torch.Tensor:
    """uint8 of shape (…, 3, height, width) to float32 with ImageNet's mean and deviation."""
    mean, std = torch.tensor([MEAN, STD], device=images.device)[..., None, None]
    # NumPy asks for huge pages. Touching fresh small ones takes longer than the arithmetic.
    values = torch.from_numpy(images.numpy().astype("f4")) if images.is_cpu else images.float()
    return values.mul_(1 / (255 * std)).sub_(mean / std)

"""A trained vision backbone, by name or path: from timm, from transformers, or one of ours."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import nn

from headcam import privacy
from headcam.models.released import is_released_backbone, load_released
from headcam.models.weights import from_hub
from headcam.schemas.errors import HeadcamError
from headcam.schemas.images import MEAN, STD

_CURE = "Give a vision model of timm or transformers, such as facebook/dinov2-small, or its folder."


class Encoder(nn.Module):
    """From uint8 pictures, channels first, to one vector each."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self._is_timm = _is_timm(name)
        net, self.side, mean, std = (
            _from_timm(name) if self._is_timm else from_hub(_load, name, _CURE)
        )
        self.net: Any = net
        self.register_buffer("mean", 255 * torch.tensor(mean)[:, None, None], persistent=False)
        self.register_buffer("std", 255 * torch.tensor(std)[:, None, None], persistent=False)
        self.eval()

    def forward(self, pictures: torch.Tensor) -> torch.Tensor:
        pixels = (pictures - self.get_buffer("mean")) / self.get_buffer("std")
        if self._is_timm:
            return torch.as_tensor(self.net(pixels))
        hidden: torch.Tensor = self.net(pixel_values=pixels).last_hidden_state
        return hidden.mean((2, 3)) if hidden.dim() == 4 else hidden[:, 0]


def _is_timm(name: str) -> bool:
    if is_released_backbone(name):
        return True
    with suppress(OSError, ValueError):
        return "architecture" in json.loads(Path(name, "config.json").read_bytes())
    return "/" not in name or name.startswith("timm/")


def _from_timm(name: str) -> tuple[nn.Module, int, Any, Any]:
    privacy.quiet_model_libraries()
    import timm

    address = f"local-dir:{name}" if Path(name).is_dir() else name.removeprefix("timm/")
    try:
        net: Any = (
            load_released(name)
            if is_released_backbone(name)
            else timm.create_model(address, pretrained=True, num_classes=0)
        )
    except (OSError, RuntimeError, ValueError) as error:
        raise HeadcamError(
            f"Cannot load {name}: {str(error).splitlines()[0][:300]} {_CURE}"
        ) from error
    config = net.pretrained_cfg
    return net, config["input_size"][-1], config["mean"], config["std"]


def _load(hub: Any, name: str, options: dict[str, Any]) -> tuple[nn.Module, int, Any, Any]:
    processor = hub.AutoImageProcessor.from_pretrained(name, **options)
    net = hub.AutoModel.from_pretrained(name, **options).float()
    size = getattr(processor, "crop_size", None) or processor.size
    side = size.get("height") or size.get("shortest_edge")
    mean, std = (getattr(processor, f"image_{x}", None) for x in ("mean", "std"))
    return getattr(net, "vision_model", net), side, mean or MEAN, std or STD

"""Vision backbones from timm, and the folder from which timm loads one again."""

import json
from pathlib import Path
from typing import Any

import timm
import torch
from safetensors.torch import save
from torch import nn

from headcam.schemas.errors import UsageError
from headcam.schemas.images import MEAN, STD
from headcam.storage.atomic import atomic_file, write_if_changed

# Our names, with timm's name and arguments. The last two are small enough for a CPU.
ARCHITECTURES: dict[str, tuple[str, dict[str, Any]]] = {
    "vits16": ("vit_small_patch16_224", {}),
    "vitb16": ("vit_base_patch16_224", {}),
    "vitb14": ("vit_base_patch16_224", {"patch_size": 14}),
    "vitl16": ("vit_large_patch16_224", {}),
    "resnext50": ("resnext50_32x4d", {}),
    "vit_mini": ("vit_tiny_patch16_224", {"patch_size": 8, "embed_dim": 48, "depth": 2}),
    "resnet_mini": (
        "resnet10t",
        {"channels": (16, 32, 64, 128), "stem_width": 16, "norm_layer": "groupnorm1"},
    ),
}


def timm_recipe(architecture: str) -> tuple[str, dict[str, Any]]:
    name, arguments = ARCHITECTURES.get(architecture, (architecture, {}))
    if ":" in name or not timm.is_model(name):
        raise UsageError(
            f"Unknown architecture {architecture!r}. "
            f"Choose from {', '.join(ARCHITECTURES)}, or give a name from timm.list_models()."
        )
    return name, arguments


class Backbone(nn.Module):
    """Images of any size to one feature vector each: the class token, or the pooled map."""

    def __init__(self, architecture: str, image_size: int, drop_path: float = 0.0) -> None:
        super().__init__()
        self._name, self._arguments = timm_recipe(architecture)
        is_vit = timm.models.is_model_in_modules(self._name, ["vision_transformer"])
        if is_vit:
            self._arguments = self._arguments | {"img_size": image_size, "dynamic_img_size": True}
        self._image_size = image_size
        net: Any = timm.create_model(
            self._name, num_classes=0, drop_path_rate=drop_path or None, **self._arguments
        )
        self.net: nn.Module = net
        self._patch = net.patch_embed.patch_size[0] if is_vit else 1
        self.width: int = net.head_hidden_size

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        # As in DINO, what fills no patch is left out: 12 of 96 pixels at a patch size of 14.
        height, width = (side - side % self._patch for side in images.shape[-2:])
        features: torch.Tensor = self.net(images[..., :height, :width])
        return features

    def export(self, folder: Path) -> None:
        """For `timm.create_model(f"local-dir:{folder}", pretrained=True)`."""
        size = self._image_size
        preparation = {"input_size": (3, size, size), "mean": MEAN, "std": STD, "crop_pct": 0.875}
        config = {
            "architecture": self._name,
            "num_classes": 0,
            "model_args": self._arguments,
            "pretrained_cfg": preparation | {"interpolation": "bicubic", "num_classes": 0},
        }
        write_if_changed(folder / "config.json", json.dumps(config, indent=1).encode())
        weights = {name: value.cpu().contiguous() for name, value in self.net.state_dict().items()}
        with atomic_file(folder / "model.safetensors", durable=True) as file:
            file.write(save(weights))

"""ImageNet-OOD (Geirhos et al., 2021): 17 sets whose 16 classes are groups of ImageNet's."""

import torch

from headcam.evaluation.datasets import Example, class_folders, folder_of, misplaced
from headcam.schemas.settings import Location

SETS = (
    *("colour", "contrast", "cue-conflict", "edge", "eidoloni", "eidolonii", "eidoloniii"),
    *("false-colour", "high-pass", "low-pass", "phase-scrambling", "power-equalisation"),
    *("rotation", "silhouette", "sketch", "stylized", "uniform-noise"),
)
# Places among ImageNet's sorted WordNet ids.
_GROUPS = {
    "airplane": "404",
    "bear": "294-297",
    "bicycle": "444 671",
    "bird": "8 10-16 18-20 22-24 80-83 87-96 98-100 127-133 135-145",
    "boat": "472 554 625 814 914",
    "bottle": "440 720 737 898 899 901 907",
    "car": "436 511 817",
    "cat": "281-286",
    "chair": "423 559 765 857",
    "clock": "409 530 892",
    "dog": "152-191 193-203 205-226 228-241 243-250 252-257 259 261-263 265-268",
    "elephant": "385 386",
    "keyboard": "508 878",
    "knife": "499",
    "oven": "766",
    "truck": "555 569 656 675 717 734 864 867",
}
CLASSES = list(_GROUPS)


def read_sets(data: Location) -> dict[str, list[Example]]:
    root = folder_of(data, "imagenet-ood", "datasets")
    folders, sets = {name.lower(): paths for name, paths in class_folders(root).items()}, {}
    for name in SETS:
        if name not in folders:
            raise misplaced(root, "imagenet-ood", f"lacks the set {name}")
        labels = [(p, {p.parent.name, *p.name.split("_")[4:5]} & {*CLASSES}) for p in folders[name]]
        if odd := [path for path, found in labels if len(found) != 1]:
            raise misplaced(root, "imagenet-ood", f"has {odd[0].name}, whose class is not clear")
        sets[name] = [Example(path, CLASSES.index(found.pop())) for path, found in labels]
    return sets


def grouped(logits: torch.Tensor) -> torch.Tensor:
    """The mean chance in each group, so that 109 kinds of dog do not outweigh one knife."""
    chances, means = logits.softmax(-1), []
    for text in _GROUPS.values():
        spans = (span.split("-") for span in text.split())
        members = [n for ends in spans for n in range(int(ends[0]), int(ends[-1]) + 1)]
        means.append(chances[:, members].mean(1))
    return torch.stack(means, 1)

"""Classification datasets, in the layouts that they are downloaded in."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, get_args

from headcam.schemas.errors import HeadcamError
from headcam.schemas.evaluation import EvalDataset, Protocol
from headcam.schemas.settings import Location, require_choice
from headcam.sources.images import IMAGE_SUFFIXES
from headcam.sources.listing import lot, natural
from headcam.sources.spreadsheet import read_sheet
from headcam.storage.folders import folder_at, read_file

Classes = dict[str, list[Path]]

_SPLIT = "train/CLASS/IMAGE and val/CLASS/IMAGE"
LAYOUTS = {
    "folders": f"{_SPLIT} (or test/), or CLASS/IMAGE, which is halved",
    "labeled-s": "ball/IMAGE, basket/IMAGE, … window/IMAGE",
    "konkle": "CATEGORY/IMAGE, with 16 or 17 images in a category",
    "konkle-vehicles": "CATEGORY/IMAGE, with 16 or 17 images in a category, and some vehicles",
    "core50": "s1/o1/IMAGE … s11/o50/IMAGE",
    "imagenet": f"{_SPLIT}; or train/CLASS/IMAGE, val/IMAGE and ILSVRC2012_devkit_t12/; "
    "or Kaggle's ILSVRC/Data/CLS-LOC/ and LOC_val_solution.csv",
    "ecoset": _SPLIT,
    "places365": f"{_SPLIT}; or data_256/a/CLASS/IMAGE, val_256/IMAGE, places365_val.txt and "
    "categories_places365.txt",
    "imagenet-ood": "SET/CLASS/IMAGE or SET/dnn/session-1/N_X_dnn_X_CLASS_….png, for 17 sets",
    "davis": "JPEGImages/480p/SEQUENCE/00000.jpg and Annotations/480p/SEQUENCE/00000.png",
    "coco": "train2017/, val2017/, and annotations/instances_train2017.json and _val2017.json",
}
_VEHICLE = re.compile(
    r"(air|aero)?plane|(motor)?(bi|cy)(ke|cle|cycle)|(sail)?boat|bus|car|helicopter|jeep|scooter"
    r"|ship|tractor|train|tricycle|truck|van"
)


class Example(NamedTuple):
    path: Path
    label: int


@dataclass(frozen=True)
class Splits:
    classes: list[str]
    train: list[Example]
    validation: list[Example]
    """Of the dataset's own training split, and not in `train`."""
    test: list[Example]


def misplaced(root: object, dataset: str, cause: str) -> HeadcamError:
    return HeadcamError(f"{root} {cause}. For {dataset}, it must hold {LAYOUTS[dataset]}.")


def folder_of(data: Location, dataset: str, *wrappers: str) -> Path:
    """`wrappers` are the folders that the download's archive puts around it."""
    if not (root := Path(data).expanduser().absolute()).is_dir():
        raise misplaced(root, dataset, "is no folder")
    return next((root / name for name in wrappers if (root / name).is_dir()), root)


def images_below(folder: Path) -> list[Path]:
    names = folder_at(folder).walk() if folder.is_dir() else ()
    return [
        folder / n
        for n in sorted((n for n in names if n.lower().endswith(IMAGE_SUFFIXES)), key=natural)
    ]


def class_folders(root: Path) -> Classes:
    found = ((f.name, images_below(f)) for f in sorted(root.glob("[!.]*/")) if f.name != "__MACOSX")
    return {name: images for name, images in found if images}


def read_splits(data: Location, dataset: EvalDataset, protocol: Protocol, seed: int) -> Splits:
    require_choice("dataset", dataset, get_args(EvalDataset))
    require_choice("protocol", protocol, get_args(Protocol))
    dataset = "imagenet" if dataset == "imagenet-ood" else dataset
    wrappers = ("core50_350x350", "core50_128x128", "places365_standard", "ObjectCategories")
    root = folder_of(data, dataset, *wrappers)
    # Neighbouring frames look alike, so they stay on one side of every cut.
    in_order = dataset == "core50" or (dataset == "labeled-s" and protocol != "paper")

    def cut(classes: Classes, share: float) -> tuple[Classes, Classes]:
        first, second = {}, {}
        for name, paths in classes.items():
            if not in_order:
                paths = sorted(paths, key=lambda path: lot(seed, f"{share}/{name}/{path.name}"))
            count = len(paths) - int(len(paths) * share + 1e-6)
            first[name], second[name] = paths[:count], paths[count:]
        return first, second

    train, test = _train_and_test(root, dataset, lambda classes: cut(classes, 0.5))
    if len(train) < 2 or not any(test.values()):
        raise misplaced(root, dataset, "has no two classes with images for training and testing")
    if dataset != "konkle-vehicles" and (unknown := test.keys() - train.keys()):
        raise misplaced(root, dataset, f"has the class {min(unknown)!r} in its test split only")
    train, validation = cut(
        train, min(1 / 6 if dataset == "core50" else 0.25, 50_000 / sum(map(len, train.values())))
    )
    classes = sorted(train.keys() | test.keys())
    return Splits(
        classes,
        *(
            [
                Example(path, label)
                for label, name in enumerate(classes)
                for path in part.get(name, ())
            ]
            for part in (train, validation, test)
        ),
    )


def _train_and_test(
    root: Path, dataset: str, halved: Callable[[Classes], tuple[Classes, Classes]]
) -> tuple[Classes, Classes]:
    if dataset == "core50":
        sessions = [class_folders(root / f"s{number}") for number in range(1, 12)]
        if not all(sessions):
            raise misplaced(root, dataset, f"lacks s{sessions.index({}) + 1}")
        return _merged(sessions[:6]), _merged(sessions[6:])
    if dataset == "labeled-s":
        return halved({name: paths[::10] for name, paths in class_folders(root).items()})
    if dataset.startswith("konkle"):
        own = {
            n: [p for p in each if p.parent.name == n] for n, each in class_folders(root).items()
        }
        kept = {name: paths for name, paths in own.items() if len(paths) in (16, 17)}
        if dataset == "konkle":
            return halved(kept)
        vehicles = {n: p for n, p in kept.items() if _VEHICLE.fullmatch(n.lower())}
        return {name: paths for name, paths in kept.items() if name not in vehicles}, vehicles
    if dataset == "imagenet" and (answers := root / "LOC_val_solution.csv").exists():
        images, rows = (
            root / "ILSVRC/Data/CLS-LOC",
            read_sheet(answers, "imageid")[1],
        )
        listed = [
            {r["predictionstring"][:9]: [images / "val" / f"{r['imageid']}.JPEG"]} for r in rows
        ]
        return class_folders(images / "train"), _merged(listed)
    if dataset == "places365" and (root / "data_256").is_dir():
        return _places(root)
    named = {f.name.lower().removeprefix("ilsvrc2012_img_"): f for f in root.glob("*/")}
    tests = ("val", "valid", "validation", "test")
    train = named.get("train") or named.get("training")
    test = next(
        (named[n] for n in (tests[::-1] if dataset == "folders" else tests) if n in named), None
    )
    if train and test:
        tested = class_folders(test)
        if not tested and dataset == "imagenet":
            tested = _by_devkit(root, test)
        return class_folders(train), tested
    if dataset != "folders" or (train and class_folders(train)):  # `train` may be a class
        raise misplaced(root, dataset, "lacks train/ or val/")
    return halved(class_folders(root))


def _by_devkit(root: Path, folder: Path) -> Classes:
    """ImageNet's own validation archive is flat. A list gives each image's class by number."""
    from scipy.io import loadmat, matlab

    data = root / "ILSVRC2012_devkit_t12" / "data"
    try:
        numbers = (data / "ILSVRC2012_validation_ground_truth.txt").read_text().split()
        synsets = loadmat(str(data / "meta.mat"), squeeze_me=True)["synsets"]
        name_of = {int(synset["ILSVRC2012_ID"]): str(synset["WNID"]) for synset in synsets}
        return _merged(
            [
                {name_of[int(number)]: [folder / f"ILSVRC2012_val_{place:08d}.JPEG"]}
                for place, number in enumerate(numbers, 1)
            ]
        )
    except (OSError, ValueError, LookupError, matlab.MatReadError) as error:
        raise misplaced(root, "imagenet", "has no classes in val/ and no whole devkit") from error


def _places(root: Path) -> tuple[Classes, Classes]:
    try:
        names, answers = (
            [
                line.split()
                for line in read_file(root / n, 1 << 26).decode().splitlines()
                if line.strip()
            ]
            for n in ("categories_places365.txt", "places365_val.txt")
        )
        name_of = {number: name.strip("/") for name, number in names}
        test = _merged([{name_of[number]: [root / "val_256" / file]} for file, number in answers])
    except (HeadcamError, ValueError, KeyError) as error:
        raise misplaced(root, "places365", "lacks a list, or has another kind of it") from error
    return {name: images_below(root / "data_256" / name) for name in name_of.values()}, test


def _merged(parts: list[Classes]) -> Classes:
    whole: Classes = {}
    for part in parts:
        for name, paths in part.items():
            whole.setdefault(name, []).extend(paths)
    return whole

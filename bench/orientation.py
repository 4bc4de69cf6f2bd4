"""The orientation check on collections of real footage in which a tenth is the other way up.

Turning a file changes the sign of its features and nothing else, so they are computed once.
"""

from pathlib import Path

import numpy as np

from bench.measure import print_table
from headcam import Source, make_shards
from headcam.pipelines.footage import stored_footage
from headcam.pipelines.orientation.features import FRAMES, FRAMES_FOR_A_BACKBONE, Look
from headcam.pipelines.orientation.fit import BACKBONE, PLAIN, judge
from headcam.storage.frame_store import FrameStore
from headcam.storage.workspace import Workspace

MODEL = "facebook/dinov2-small"


def features_of(folders: list[Path], workspace: Path, backbone: str | None) -> dict:
    for folder in folders:
        make_shards(Source(folder, "folder"), workspace, progress=False, check_orientation=False)
    space, count = Workspace.at(workspace), FRAMES_FOR_A_BACKBONE if backbone else FRAMES
    look, store = Look(space, backbone), FrameStore(space)
    return {f.name: look.features(f.spread(store, count)) for f in stored_footage(space)}


def trials(features: list, bar, size: int, count: int) -> tuple[float, float]:
    """The shares that are turned: of the exceptions, and of the others."""
    random, turned, exceptions = np.random.default_rng(0), [], []
    for _ in range(count):
        signs = random.permutation(np.where(np.arange(size) < round(size / 10), -1, 1))
        files = [
            features[n] * s for n, s in zip(random.permutation(len(features)), signs, strict=False)
        ]
        turned += list(judge(files, list(map(str, range(size))), [False] * size, bar).is_exception)
        exceptions += list(signs < 0)
    turned, exceptions = np.array(turned), np.array(exceptions)
    return turned[exceptions].mean(), turned[~exceptions].mean()


def run(footage: Path, cache: Path) -> None:
    folders, rows = [footage, footage.parent / "cameras", footage.parent / "kinetics"], {}
    own = {path.name for path in footage.iterdir()}
    for backbone, bar in ((None, PLAIN), (MODEL, BACKBONE)):
        found = features_of(folders, cache / "orientation", backbone)
        fixed = ("intel", "sam2", "tcow")
        for title, names, size in (
            ("all the footage", own, None),
            ("its headcams", {name for name in own if not name.startswith(fixed)}, None),
            ("any ten of the footage", own, 10),
            ("with phone and Kinetics clips, not tuned on", set(found), None),
        ):
            size = size or len(names)
            right, wrong = trials([found[name] for name in sorted(names)], bar, size, 200)
            rows.setdefault(title, [title, size]).extend([f"{right:.0%}", f"{wrong:.1%}"])
    header = ["Collection", "Files", "Found", "Wrongly turned", "Found, DINOv2", "Wrongly turned"]
    print_table("Orientation, 200 draws each", header, rows.values())

import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import HealthCheck, settings

from headcam.video import spans
from tests.helpers import Job, shard
from tests.videos import numbered_picture, steady, write_video

settings.register_profile(
    "quick",
    max_examples=60,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.register_profile(
    "thorough", settings.get_profile("quick"), max_examples=1000, derandomize=False
)
settings.load_profile(os.environ.get("HEADCAM_TEST_PROFILE", "quick"))
os.environ.pop("RAY_ADDRESS", None)
os.environ["SVT_LOG"] = "0"


@pytest.fixture(scope="session")
def real_data():
    if not os.environ.get("HEADCAM_TEST_DATA"):
        pytest.skip("needs real footage: set HEADCAM_TEST_DATA (see docs/development.md)")
    return Path(os.environ["HEADCAM_TEST_DATA"]).resolve()


@pytest.fixture
def span_frames(monkeypatch):
    """Call it to cut small videos into spans of about that many frames."""
    return lambda frames: monkeypatch.setattr(spans, "SPAN_PIXELS", frames * 640 * 480 // 2)


@pytest.fixture(scope="session")
def three_videos(tmp_path_factory):
    """40, 50 and 60 samples at 5 fps. Copy the folder before changing it."""
    folder = tmp_path_factory.mktemp("three")
    for seed, name in enumerate(("a.mp4", "b.mp4", "sub/c.mp4")):
        write_video(folder / name, steady(240 + 60 * seed), seed=seed)
    return folder


@pytest.fixture(scope="session")
def three_sharded(three_videos, tmp_path_factory):
    return shard(three_videos, tmp_path_factory.mktemp("three-workspace"))


@pytest.fixture(scope="session")
def heavy(tmp_path_factory):
    """A job of eight units and 64 shards, long enough to be interrupted."""
    folder = tmp_path_factory.mktemp("heavy")
    picture, fast = numbered_picture(0, (640, 480)), ("libx264", {"preset": "ultrafast", "g": "60"})
    for n in range(8):
        write_video(
            folder / f"{'SA'[n % 2]}_20200215_0614_0{n}.mp4",
            steady(180),
            codec=fast,
            size=(640, 480),
            pictures=lambda frame, n=n: np.roll(picture, 9 * n + frame, axis=1),
        )
    return Job(folder, tmp_path_factory.mktemp("heavy-reference"))


@pytest.fixture
def videos(three_videos, tmp_path):
    return shutil.copytree(three_videos, tmp_path / "videos")


@pytest.fixture
def workspace(tmp_path):
    return tmp_path / "workspace"

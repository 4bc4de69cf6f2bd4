import os
import shutil

import numpy as np
import pytest
import simplejpeg
import torch
from PIL import Image, ImageDraw

from bench import orientation as measured
from headcam import ShardSet, orient
from headcam.models.backbones import Backbone
from headcam.pipelines.orientation.features import Look
from headcam.pipelines.orientation.fit import BACKBONE, PLAIN, judge
from headcam.storage.orientations import read_decisions
from headcam.storage.workspace import Workspace
from headcam.video.still import jpeg_of
from tests.helpers import cli_json, shard
from tests.videos import steady, write_video

SIZE = (128, 96)


def room(random):
    """A light wall over a brown floor, with things in the way."""
    image, horizon = (
        Image.new("RGB", SIZE, tuple(random.integers(150, 240, 3))),
        random.integers(30, 66),
    )
    pen = ImageDraw.Draw(image)
    pen.rectangle(
        (0, horizon, *SIZE),
        tuple((random.uniform(0.6, 1.1) * np.array([150, 105, 65])).astype(int)),
    )
    for x, y in random.integers(0, 110, (6, 2)).tolist():
        pen.ellipse((x, y, x + 24, y + 24), tuple(random.integers(0, 255, 3)))
    return image


def as_stored(image, upside_down, lens=False):
    """With a large timestamp, and a lens border that is off centre. Both are the camera's."""
    image = image.rotate(180 * upside_down)
    if lens:
        hole = Image.new("L", SIZE)
        ImageDraw.Draw(hole).ellipse((-6, -32, 122, 78), 255)
        image = Image.composite(image, Image.new("RGB", SIZE), hole)
    ImageDraw.Draw(image).text(
        (20, 83), "2020/02/15 10:30:59", "white", stroke_width=1, stroke_fill="black"
    )
    return image


def write_rooms(folder, numbers, upright):
    for n in numbers:
        random = np.random.default_rng(n)
        frames = [np.asarray(as_stored(room(random), n not in upright)) for _ in range(10)]
        path = folder / f"Y_202002{n + 1:02d}_06{n:02d}_01.mp4"
        write_video(path, steady(10, 5), size=SIZE, fps=5, pictures=frames.__getitem__)


def upside_down(summary):
    """By the numbers in their names: the videos whose stored frames have the floor on top."""
    blue = {}
    for sample in ShardSet(summary.path):
        image = simplejpeg.decode_jpeg(sample.jpg)[..., 2]
        blue.setdefault(int(sample.meta["video"][13:15]), []).append(
            image[:30].mean() - image[-30:].mean()
        )
    return {number for number, differences in blue.items() if np.mean(differences) < 0}


@pytest.fixture(scope="module")
def rooms(tmp_path_factory):
    write_rooms(folder := tmp_path_factory.mktemp("rooms"), range(12), upright={3})
    return folder


def test_exceptions_are_corrected_by_default_and_decisions_stay_put(rooms, tmp_path, workspace):
    videos = shutil.copytree(rooms, tmp_path / "videos")
    (blocked := tmp_path / "blocked" / "torch.py").parent.mkdir()
    blocked.write_text("raise SystemExit('torch was imported')")
    env = os.environ | {"PYTHONPATH": str(blocked.parent)}
    first = cli_json("shards", videos, "--dataset", "saycam", "-w", workspace, env=env)
    assert first["decoded_hours"] * 3600 == pytest.approx(2 * 13, abs=0.01)
    assert "corrected: 1 video(s), such as Y_20200204_0603_01.mp4" in first["notes"][0]
    again = shard(videos, workspace, "saycam")
    assert upside_down(again) == set() and not again.rebuilt and not again.decoded_hours
    before = read_decisions(Workspace(workspace))

    write_rooms(videos, range(12, 15), upright={14})
    (videos / "Y_20200204_0603_01.mp4").rename(videos / "Y_20200204_0603_02.mp4")
    more = shard(videos, workspace, "saycam")
    assert upside_down(more) == set() and more.decoded_hours * 3600 == pytest.approx(
        2 * 4, abs=0.01
    )
    assert before.items() < read_decisions(Workspace(workspace)).items()

    (table := tmp_path / "saved.csv").write_text("video,right_side_up\nY_20200206_0605_01.mp4,1")
    found = orient(workspace, table=table, progress=False)
    assert (found.in_tables, found.checked, len(found.corrected)) == (1, 14, 2)
    assert found.to_decode == ["Y_20200206_0605_01.mp4"]
    last = shard(videos, workspace, "saycam")
    assert upside_down(last) == {5} and last.decoded_hours * 3600 == pytest.approx(2, abs=0.01)


def test_it_abstains_on_few_videos_and_can_be_turned_off(rooms, tmp_path):
    (few := tmp_path / "few").mkdir()
    for path in sorted(rooms.iterdir())[:7]:
        shutil.copy(path, few)
    made = shard(few, tmp_path / "a", "saycam")
    assert upside_down(made) == {3} and "unchecked, as a check needs 8 videos: 7" in made.notes[0]
    assert upside_down(shard(rooms, tmp_path / "b", "saycam", check_orientation=False)) == {3}
    assert upside_down(shard(rooms, tmp_path / "a", "saycam")) == set()


def verdicts(files, days=None):
    features = [Look(None).features([jpeg_of(image) for image in each]) for each in files]
    return judge(features, days or list(map(str, range(len(files)))), [False] * len(files), PLAIN)


@pytest.mark.parametrize("lens", [False, True])
def test_timestamps_and_lens_borders_are_no_evidence(lens):
    random = np.random.default_rng(1)
    files = [[as_stored(room(random), n in (4, 9), lens) for _ in range(12)] for n in range(20)]
    assert np.flatnonzero(verdicts(files).is_exception).tolist() == [4, 9]

    def noise():
        coarse = Image.fromarray(random.integers(30, 255, (6, 8, 3), np.uint8))
        return coarse.resize(SIZE, Image.BICUBIC)

    blind = verdicts([[as_stored(noise(), False, lens) for _ in range(12)] for _ in range(30)])
    assert not blind.is_reliable and not blind.is_exception.any()


def test_files_of_one_day_do_not_vouch_for_each_other():
    random = np.random.default_rng(2)
    files = [[room(random) for _ in range(8)] for _ in range(18)]
    files += [[image.rotate(180) for image in files.pop()]] * 4
    found = verdicts(files, [*map(str, range(17)), *"dddd"])
    assert np.flatnonzero(found.is_exception).tolist() == [17, 18, 19, 20]


@pytest.mark.long
def test_real_footage(real_data, workspace):
    def shares(backbone, bar):
        found = measured.features_of([real_data / "footage"], workspace, backbone)
        return measured.trials(list(found.values()), bar, len(found), 30)

    assert shares(None, PLAIN)[1] < 0.01
    right, wrong = shares(measured.MODEL, BACKBONE)
    assert right >= 0.9 and wrong < 0.01


def test_a_backbone_goes_over_earlier_decisions(rooms, workspace, tmp_path):

    torch.manual_seed(0)
    Backbone("resnet_mini", 32).export(tmp_path / "net")
    shard(rooms, workspace, "saycam", check_orientation=False)
    found = orient(workspace, backbone=str(tmp_path / "net"), workers=1, progress=False)
    assert found.to_decode == found.corrected == ["Y_20200204_0603_01.mp4"]
    assert orient(workspace, progress=False) == found
    assert upside_down(shard(rooms, workspace, "saycam")) == set()

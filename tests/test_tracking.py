import numpy as np
import pytest
import simplejpeg

from bench.mining import score_scenes
from headcam.mining.propose import Proposal
from headcam.mining.survey import survey
from headcam.mining.tracks import Scene
from headcam.mining.verify import check, joined, search
from headcam.models.detector import Detection
from headcam.pipelines.footage import Reel
from tests.toy_world import SIZE, boxes_in, picture

HEADINGS = {
    "top": (0, -1),
    "top-right": (1, -1),
    "right": (1, 0),
    "bottom-right": (1, 1),
    "bottom": (0, 1),
    "bottom-left": (-1, 1),
    "left": (-1, 0),
    "top-left": (-1, -1),
}


def ramp(time_s, start_s=3, seconds=1.6):
    return np.clip((time_s - start_s) / seconds, 0, 1)


def filmed(draw, seconds=8, blind=lambda frame: False):
    times = np.arange(seconds * 5) / 5
    jpgs = [simplejpeg.encode_jpeg(draw(time_s), 90) for time_s in times]
    reel, looked = Reel(times, [], jpgs.__getitem__), set()

    def look(frames):
        looked.update(frames)
        found = {frame: [] if blind(frame) else boxes_in(reel.image(frame)) for frame in frames}
        return {f: [Detection("ball", 0.9, box) for box in boxes] for f, boxes in found.items()}

    look.frames = looked
    return look, Scene(reel, survey(reel), 0.5, 1.5)


def events(draw, **options):
    clips = joined(list(search(*filmed(draw, **options), ["ball"])))
    return [(clip.kind, clip.direction, clip.motion) for clip in clips if clip.verified]


@pytest.mark.parametrize("direction", HEADINGS)
def test_exits_by_the_object_and_by_the_head(direction):
    way = 0.9 * np.multiply(HEADINGS[direction], SIZE)
    assert events(lambda t: picture([way * ramp(t)])) == [("exit", direction, "object")]
    assert events(lambda t: picture([(0, 0)], -way * ramp(t))) == [("exit", direction, "head")]


def test_occlusions():
    behind = events(lambda t: picture([(-50 + 100 * ramp(t), 0)], cover=(50, 0)))
    assert behind == [("occluded", "right", "object")]
    covered = events(lambda t: picture([(0, 0)], cover=(0, -150 * (1 - ramp(t)))))
    assert covered == [("occluded", None, "none")]


def test_only_the_one_that_goes_among_its_twins_with_a_flickering_detector():
    def draw(time_s):
        return picture([(-70, 20), (0, 20 - 220 * ramp(time_s)), (70, 20)])

    for seed in range(6):
        misses = np.random.default_rng(seed).random(40) < 0.25
        assert events(draw, blind=misses.__getitem__) == [("exit", "top", "object")]


@pytest.mark.parametrize(
    ("draw", "blind_from"),
    [
        (lambda t: picture([(0, 0)]), 15),
        (lambda t: picture([(0, 0)], cover=(300 * (ramp(t) - 0.5), 0)), 99),
        (lambda t: picture([(0, 0)], cover=(36 + 150 * (1 - ramp(t)), 0)), 23),
        (lambda t: picture([(0, 0)]) // (1 if t < 3 else 20), 99),
        (lambda t: picture([(200 * ramp(t, 6.4, 1), 0)]), 99),
        (lambda t: picture([(500 * ramp(t, 3, 1.5) - 250, 0)]), 99),
    ],
    ids=["lost", "brief cover", "half covered", "lights out", "at the very end", "flies past"],
)
def test_what_is_no_event(draw, blind_from):
    assert events(draw, blind=lambda frame: frame >= blind_from) == []


def test_an_event_at_the_seam_of_two_sections_comes_once_and_stillness_is_cheap():
    for start_s in (58.6, 59.0):
        look, scene = filmed(lambda t, s=start_s: picture([(230 * ramp(t, s), 0)]), seconds=66)
        assert [clip.verified for clip in search(look, scene, ["ball"])] == [True]
        assert len(look.frames) < 330 / 8


def test_inventions_are_rejected_with_a_reason():
    look, scene = filmed(lambda t: picture([(230 * ramp(t, 9), 0)]), seconds=14)
    proposals = [("ball", 2, 3), ("cup", 9, 10), ("ball", 9, 10)]
    assert [check(look, scene, Proposal(*p, "occluded"))[0].reason for p in proposals] == [
        "stays in view",
        "the detector does not see it steadily",
        None,
    ]


def test_suggestions_follow_shake_and_light():
    def clip(shake, light):
        def draw(t):
            view = picture([(230 * ramp(t), 0)], (0, shake * np.sin(11 * t)))
            return np.where(view[..., :1] > 220, view, view * light).astype(np.uint8)

        (found,) = search(*filmed(draw), ["ball"])
        return found

    good, shaky, dim = clip(0, 1), clip(20, 1), clip(0, 0.27)
    assert (good.suggested_camera_stability, shaky.suggested_camera_stability) == (
        "Very Stable",
        "Shaky",
    )
    assert good.suggested_scene_visibility in ("Good", "Excellent")
    assert dim.suggested_scene_visibility == "Poor" and good.score > max(shaky.score, dim.score)


def test_dark_blurred_and_unchanged_seconds_are_skipped():
    def draw(time_s):
        view = picture([], (40 * min(time_s, 6), 0))
        if 4 <= time_s < 5:
            view = np.mean([np.roll(view, n, 1) for n in range(25)], 0).astype(np.uint8)
        return view // 20 if 2 <= time_s < 3 else view

    _, scene = filmed(draw, seconds=12)
    chosen = scene.reel.times[scene.survey.each_second(scene.reel.times)]
    assert chosen.astype(int).tolist() == [0, 1, 3, 5, 6, 11]


@pytest.mark.long
def test_composed_scenes_that_were_not_used_for_tuning(real_data):
    n = score_scenes(real_data, range(1, 420, 2))
    assert n["found"] >= 0.9 * n["clips"] and n["found"] >= 0.85 * n["events"], n
    assert n["direction"] >= 0.95 * n["found"], n

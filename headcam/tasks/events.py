"""The usable clips, each as a few frames that show the object and then its absence."""

from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from functools import partial

import numpy as np

from headcam.annotation.voting import Ruling
from headcam.jobs.runner import Runner
from headcam.jobs.stage import Failure, Stage, UnitError
from headcam.pipelines.footage import Footage, Reel, damage_as
from headcam.schemas.clips import Clip
from headcam.schemas.labels import QUESTIONS
from headcam.schemas.videos import Problem
from headcam.storage.frame_store import FrameStore
from headcam.tasks.looks import look_of
from headcam.tasks.material import Event, Frame, Origin
from headcam.video.still import upright

_LEAST_FRAMES, _BEFORE, _AFTER = 5, 6, 3
_RIVAL_S = 1.0

_Unit = tuple[Footage, list[Clip]]
_Shown = list[tuple[int, float, int]]


def usable_events(
    usable: Sequence[Ruling],
    known: Collection[Clip],
    origins: dict[str, Origin],
    store: FrameStore,
    runner: Runner,
    problems: list[Problem],
) -> tuple[list[Event], Counter[str]]:
    """With the reasons for which other usable clips were left out."""
    by_id, ruled = {clip.clip_id: clip for clip in known}, {r.clip_id: r for r in usable}
    left_out, units, alike = Counter[str](), dict[str, _Unit](), defaultdict(list)
    for each in known:
        alike[each.content_id, each.turned, each.object].append(each)
    for ruling in usable:
        clip = by_id.get(ruling.clip_id)
        footage = clip and (origin := origins.get(clip.recording)) and origin.frames
        if not clip or not isinstance(footage, Footage):
            left_out["their videos are not chosen, or their frames not stored here"] += 1
        elif clip.turned != footage.video.recording.turned:
            left_out["their video was turned after they were mined"] += 1
        elif not ruling.direction_of(clip) or not clip.track:
            left_out["they have no direction"] += 1
        else:
            units.setdefault(clip.content_id, (footage, []))[1].append(clip)

    stage: Stage[_Unit, list[_Shown]] = Stage(
        "frames", partial(_choose_frames, store), "clips", lambda u: len(u[1]), lambda _: 600
    )
    events: dict[str, Event] = {}
    with runner.run(stage, units.values(), sum(map(stage.amount, units.values()))) as outcomes:
        for (footage, clips), outcome in outcomes:
            if isinstance(outcome, Failure):
                problems.append(Problem(footage.name, outcome.reason))
                continue
            for clip, shown in zip(clips, outcome, strict=True):
                if len(shown) < _LEAST_FRAMES:
                    left_out[f"they have fewer than {_LEAST_FRAMES} frames"] += 1
                    continue
                frames = tuple(Frame(origins[clip.recording], *each) for each in shown)
                others = alike[clip.content_id, clip.turned, clip.object]
                events[clip.clip_id] = _event(clip, ruled[clip.clip_id], frames, others)
    return [events[clip_id] for clip_id in sorted(events)], left_out


def _event(clip: Clip, ruling: Ruling, frames: tuple[Frame, ...], alike: list[Clip]) -> Event:
    first = min(clip.track, key=lambda sighting: abs(sighting.time_s - frames[0].time_s))
    has_rival = any(
        other is not clip and clip.start_s - _RIVAL_S < other.event_s < clip.end_s + _RIVAL_S
        for other in alike
    )
    labels = {"clip_id": clip.clip_id} | {
        question: ruling.answer(question) for question in QUESTIONS
    }
    return Event(frames, clip.object, ruling.direction_of(clip) or "", first[1:], has_rival, labels)


def _choose_frames(store: FrameStore, unit: _Unit) -> list[_Shown]:
    with damage_as(UnitError):
        reel = unit[0].reel(store)
        return [
            [(n, float(reel.times[n]), look_of(upright(reel.jpg(n), 64))) for n in _shown(c, reel)]
            for c in unit[1]
        ]


def _shown(clip: Clip, reel: Reel) -> list[int]:
    """Closer together towards the event, where the object may move fast."""
    start = reel.at(max(clip.start_s, clip.track[0].time_s))
    gone, end = reel.at(clip.event_s), reel.at(clip.end_s)
    if gone - start < 2:
        return []
    count = min(gone - start, _BEFORE)
    spread = np.linspace(1, 0, count) ** 2 * (gone - start - count)
    before = gone - np.arange(count, 0, -1) - spread.round()
    after = np.linspace(gone, end, _AFTER).round()
    return sorted({int(frame) for frame in (*before, *after)})

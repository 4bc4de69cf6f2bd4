"""The verify stage: one video's candidates, from the LLM's proposals or from tracks alone."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from headcam.jobs.stage import UnitError
from headcam.mining.detections import Detections
from headcam.mining.linking import every_box
from headcam.mining.propose import Proposal
from headcam.mining.search import Ending, Look, find_endings
from headcam.mining.suggest import suggest
from headcam.mining.survey import surveyed
from headcam.mining.tracks import Scene
from headcam.mining.words import normalise_name
from headcam.models.detector import DetectorSpec
from headcam.pipelines.footage import Footage, damage_as
from headcam.schemas import versions
from headcam.schemas.clips import Clip, Sighting
from headcam.storage.clips import write_clips
from headcam.storage.workspace import Workspace
from headcam.video.cut import clip_rate

_SECTION_S, _MARGIN_S = 60, 4
_LOOK_AT_LEAST_EVERY_S = 3
_LEAD_S = 3.0  # of a clip, before the event
_PROPOSAL_SLACK_S = 1.5
_TOGETHER_S = 0.7


class Errand(NamedTuple):
    footage: Footage
    proposals: Sequence[Proposal] | None
    """None for a search of the whole video."""

    def placing(self) -> dict[str, Any]:
        """A clip's fields that stored events lack, so that renaming a file costs nothing."""
        recording, probe = self.footage.video.recording, self.footage.video.probe
        names = ("video", "turned", "subject", "age_days")
        return {name: getattr(recording, name) for name in names} | {
            "content_id": probe.content_id,
            "fps": clip_rate(probe),
            "proposer": "tracks" if self.proposals is None else "llm",
        }


@dataclass(frozen=True)
class Verify:
    workspace: Workspace
    spec: DetectorSpec
    words: Sequence[str]
    """For a search."""
    confidence: float | None
    gone_s: float

    def path(self, errand: Errand) -> Path:
        sought = self.words if errand.proposals is None else ("proposals", errand.proposals)
        rules = (versions.MINING, self.spec.fingerprint, self.confidence, self.gone_s)
        name = errand.footage.file_name(sought, rules)
        return self.workspace.mining / "events" / f"{name}.parquet"

    def __call__(self, errand: Errand) -> int:
        """The number of frames that the detector looked at."""
        footage, detector = errand.footage, self.spec.load()
        classes = detector.classes and set(map(normalise_name, detector.classes))
        lookers: dict[Sequence[str], Detections] = {}
        with damage_as(UnitError):
            reel, survey = surveyed(self.workspace, footage)
            scene = Scene(reel, survey, self.confidence or detector.confidence, self.gone_s)

            def looker(words: Sequence[str]) -> Detections:
                if (words := () if classes else tuple(words)) not in lookers:
                    arguments = (self.workspace, footage, reel, self.spec, words, scene.confidence)
                    lookers[words] = Detections(*arguments)
                return lookers[words]

            clips: list[Clip] = []
            if errand.proposals is None:
                clips += search(looker(self.words), scene, self.words)
            for proposal in errand.proposals or ():
                if classes and proposal.object not in classes:
                    clips.append(_rejected(proposal, "the detector has no such class"))
                else:
                    clips += check(looker([proposal.object]), scene, proposal)
        for detections in lookers.values():
            detections.save()
        write_clips(self.path(errand), joined(clips))
        return sum(detections.calls for detections in lookers.values())


def search(look: Look, scene: Scene, words: Sequence[str]) -> Iterator[Clip]:
    """Section by section, so that time and memory grow in step with the video."""
    for start_s in range(0, int(scene.reel.times[-1]) + 1, _SECTION_S):
        endings, _ = _endings_between(look, scene, words, start_s, start_s + _SECTION_S)
        yield from (
            as_clip(ending, scene) for ending in endings if not ending.track.is_small(scene)
        )


def check(look: Look, scene: Scene, proposal: Proposal) -> list[Clip]:
    start_s, end_s = proposal.last_seen_s - _PROPOSAL_SLACK_S, proposal.gone_s + _PROPOSAL_SLACK_S
    endings, steady = _endings_between(look, scene, [proposal.object], start_s, end_s)
    clips = [as_clip(ending, scene) for ending in endings]
    reason = "stays in view" if steady else "the detector does not see it steadily"
    return [clip for clip in clips if clip.verified] or clips[:1] or [_rejected(proposal, reason)]


def _endings_between(
    look: Look, scene: Scene, words: Sequence[str], start_s: float, end_s: float
) -> tuple[list[Ending], set[str]]:
    reel, after_s = scene.reel, scene.gone_s + 1.5
    frames = slice(reel.at(int(start_s - _MARGIN_S)), reel.at(int(end_s + after_s + 1)) + 1)
    first_looks = scene.survey.each_second(reel.times, frames, _LOOK_AT_LEAST_EVERY_S)
    scene.searches.clear()
    endings, steady = find_endings(look, scene, words, first_looks)
    return [e for e in endings if start_s <= e.track.hits[-1].time_s < end_s], steady


def as_clip(ending: Ending, scene: Scene) -> Clip:
    reel, hits, verdict = scene.reel, ending.track.hits, ending.verdict
    event = hits[-1].frame + 1
    start = max(reel.at(reel.times[event] - _LEAD_S), hits[0].frame)
    end = reel.at(hits[-1].time_s + scene.gone_s)
    boxes = every_box(ending.track, start, scene) if verdict.reason is None else {}
    return Clip(
        "",
        "",
        ending.name,
        float(reel.times[start]),
        float(reel.times[end]),
        float(reel.times[event]),
        verdict.kind,
        verdict.direction,
        verified=verdict.reason is None,
        reason=verdict.reason,
        motion=verdict.motion,
        track=tuple(Sighting(reel.times[f], *box.round(4).flat) for f, box in boxes.items()),
        **suggest(ending, slice(start, end + 1), scene)._asdict(),
    )


def _rejected(proposal: Proposal, reason: str) -> Clip:
    name, seen_s, gone_s, kind = proposal
    return Clip("", "", name, seen_s, gone_s, gone_s, kind, reason=reason)


def joined(clips: list[Clip]) -> list[Clip]:
    """Things of one class that go the same way at once make one clip."""
    kept: dict[object, list[Clip]] = {}
    for clip in sorted(clips, key=lambda clip: (clip.event_s, clip.track)):
        alike = kept.setdefault((clip.object, clip.kind, clip.direction, clip.reason), [])
        if not alike or clip.event_s - alike[-1].event_s > _TOGETHER_S:
            alike.append(clip)
        elif clip.track[-1:] != alike[-1].track[-1:]:  # else two proposals led to one event
            alike[-1] = replace(alike[-1], end_s=clip.end_s, instances=alike[-1].instances + 1)
    return [clip for alike in kept.values() for clip in alike]

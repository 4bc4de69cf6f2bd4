"""Collect the material for a benchmark: usable clips, and objects from a detector or a file."""

from dataclasses import dataclass, field
from functools import cached_property

from headcam.annotation.private import private_spans
from headcam.annotation.store import read_labels
from headcam.annotation.voting import private_clips, rulings
from headcam.jobs.runner import Runner
from headcam.mining.detections import noted_detector
from headcam.mining.words import is_object, normalise_words, toddler_nouns
from headcam.models.detector import DetectorSpec
from headcam.pipelines.footage import Footage, footage_to_study
from headcam.schemas.labels import Label
from headcam.schemas.tasks import TaskSettings
from headcam.schemas.videos import Problem
from headcam.storage.clips import read_clips
from headcam.storage.frame_store import FrameStore
from headcam.storage.workspace import Workspace
from headcam.task_sets.withdraw import Barred, is_barred
from headcam.tasks.coco import read_coco
from headcam.tasks.events import usable_events
from headcam.tasks.examine import examine_photos
from headcam.tasks.lexicon import Lexicon, read_words
from headcam.tasks.material import Event, Frame, Origin, Thing, TooLittleError
from headcam.tasks.spot import Spot, seconds_between_looks, spot_things

_PHOTOS_FOR_AN_ITEM, _LEAST_PHOTOS = 3, 2000


@dataclass
class Gatherer:
    workspace: Workspace
    settings: TaskSettings
    device: str
    runner: Runner
    problems: list[Problem] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    credits: list[str] = field(default_factory=list)

    @cached_property
    def _labels(self) -> list[Label]:
        return read_labels(self.workspace)

    @cached_property
    def _videos(self) -> list[Footage]:
        settings = self.settings
        return footage_to_study(self.workspace, settings.child, settings.dataset, self.notes.append)

    @cached_property
    def _origins(self) -> dict[str, Origin]:
        return {origin.recording: origin for origin in map(Origin.of, self._videos)}

    @cached_property
    def _barred(self) -> Barred:
        return private_spans(self.workspace, private_clips(self._labels))

    def _may_show(self, frame: Frame) -> bool:
        return not is_barred(self._barred, frame.origin.recording, frame.time_s)

    def events(self) -> list[Event]:
        ruled = rulings(self._labels)
        if not (usable := [ruling for ruling in ruled if ruling.is_usable(self.settings.rule)]):
            raise TooLittleError(
                f"none of {len(ruled):,} labelled clip(s) is usable; see `headcam label stats`"
                if ruled
                else "no clip is labelled; run `headcam mine` and `headcam label serve`"
            )
        store, known = FrameStore(self.workspace), read_clips(self.workspace.known_clips)
        found, left_out = usable_events(
            usable, known, self._origins, store, self.runner, self.problems
        )
        events = [event for event in found if all(map(self._may_show, event.frames))]
        left_out["they are close to a private clip"] += len(found) - len(events)
        self.notes += [f"Left out {n:,} usable clip(s): {why}." for why, n in left_out.items() if n]
        self.credits.append(
            "Delayed response: clips that models found, and whose labels call them usable. "
            "A direction is the labels' majority, or a tracker's where no label gave one."
        )
        return events

    def things(self) -> tuple[list[Thing], Lexicon]:
        settings, chosen = self.settings, {}
        if settings.words:
            chosen = read_words(settings.words)
        elif settings.objects:
            chosen = dict.fromkeys(normalise_words(settings.objects), "")
        things, words = self._from_files(chosen) if settings.coco else self._detected(chosen)
        things = [thing for thing in things if thing.word in words and self._may_show(thing.frame)]
        if absent := sorted(chosen.keys() - {thing.word for thing in things}):
            listed = ", ".join(absent[:20]) + " …" * (len(absent) > 20)
            self.notes.append(f"No picture was found for {len(absent):,} word(s): {listed}")
        return things, Lexicon(words)

    def _from_files(self, chosen: dict[str, str]) -> tuple[list[Thing], dict[str, str]]:
        files = [read_coco(file, self.settings.images) for file in self.settings.coco]
        given = {word: kind for boxes in files for word, kind in boxes.categories.items()}
        words = {word: kind for word, kind in given.items() if is_object(word) and word != "person"}
        if chosen:  # two schemes of categories are not mixed
            words = chosen if any(chosen.values()) else {w: given.get(w, "") for w in chosen}
        self.credits += dict.fromkeys(boxes.credit for boxes in files)
        most = max(_PHOTOS_FOR_AN_ITEM * self.settings.items, _LEAST_PHOTOS)
        arguments = (most, self.settings.seed, self.runner, self.problems)
        return examine_photos(self.workspace, files, words, *arguments), words

    def _detected(self, chosen: dict[str, str]) -> tuple[list[Thing], dict[str, str]]:
        name, size, confidence = noted_detector(self.workspace) or ("", None, None)
        if self.settings.detector not in (None, name):
            name, size, confidence = self.settings.detector or "", None, None
        if not name:
            raise TooLittleError(
                "it needs objects; run `headcam mine`, or give --detector or --coco"
            )
        spec, videos = DetectorSpec.named(name, size, self.device), self._videos
        words = tuple(sorted(chosen)) or toddler_nouns()
        spot = Spot(self.workspace, spec, words, confidence, seconds_between_looks(videos))
        self.credits.append("Objects: model-labelled by a detector, so some words will be wrong.")
        things = spot_things(spot, videos, self._origins, self.runner, self.problems)
        return things, chosen or dict.fromkeys(words, "")

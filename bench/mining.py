"""The miner: how right it is on composed scenes, and what it saves on real footage."""

from collections import Counter
from pathlib import Path

from bench.measure import print_table
from bench.scenes import compose
from headcam import LlmSettings, MineSettings, Source, make_shards
from headcam.mining import describe, propose
from headcam.mining.ask import USUAL_LINE, Asker
from headcam.mining.detections import UNSURE_SHARE, Detections
from headcam.mining.prompt_files import read_prompts
from headcam.mining.search import find_endings
from headcam.mining.survey import survey, surveyed
from headcam.mining.tracks import Scene
from headcam.mining.verify import as_clip, joined, search
from headcam.mining.words import normalise_name, toddler_nouns
from headcam.models.detector import DetectorSpec
from headcam.models.llm import Llm, Usage
from headcam.pipelines.footage import stored_footage
from headcam.storage.workspace import Workspace

DETR = DetectorSpec("facebook/detr-resnet-50", None, "cpu")
# For each known event: a stretch in which the object shows, and one in which it is gone.
KNOWN = {
    "intel_bottle-detection.mp4": [(5, 7, 7.4, 11), (15, 17.6, 18.2, 22), (30, 31.8, 32.4, 36)],
    "tcow_teaduck2.mp4": [(0, 1, 2, 5)],
    "sam2_02_cups.mp4": [(0, 1, 1.5, 4.5)],
}


def score_scenes(data: Path, numbers, detector=None) -> Counter:
    """An event is found if a clip has its object and its time, to within a second."""
    counts = Counter()
    for number in numbers:
        composed = compose(data, number)
        reel, truth, found = composed.reel, composed.truth, {} if detector else composed.simulated

        def look(frames, reel=reel, found=found):
            for frame in set(frames) - found.keys():
                seen = detector.detect([reel.image(frame)], [], UNSURE_SHARE * detector.confidence)
                found[frame] = [d._replace(name=normalise_name(d.name)) for d in seen[0]]
            return {frame: found[frame] for frame in frames}

        scene = Scene(reel, survey(reel), detector.confidence if detector else 0.5, 1.5)
        clips = [c for c in joined(list(search(look, scene, [composed.name]))) if c.verified]
        counts.update(scenes=1, events=bool(truth), clips=len(clips))
        if detector and truth:
            early = (d for frame in found if frame < 13 for d in found[frame])
            counts["detected"] += sum(d.name == composed.name and d.score >= 0.8 for d in early) > 1
        if right := [clip for clip in clips if truth and abs(clip.event_s - truth[3]) <= 1]:
            told = (right[0].kind, right[0].direction, right[0].motion)
            counts["found"] += 1
            for name, ours, true in zip(("kind", "direction", "motion"), told, truth, strict=False):
                counts[name] += ours == true
    return counts


def _scene_row(name: str, n: Counter) -> list:
    shares = [n["found"] / n["clips"], n["found"] / n["events"]]
    shares += [n[what] / n["found"] for what in ("direction", "kind", "motion")]
    return [name, n["scenes"], n["events"], *(f"{share:.1%}" for share in shares)]


def every_frame(asker: Asker, reel, usage: Usage) -> None:
    """One request for each second's frame as it is stored, and the same windows over them."""
    frames = sorted({reel.at(second) for second in range(int(reel.times[-1]) + 1)})
    for frame in frames:
        size = reel.image(0).shape[1::-1]
        request = describe.describe_request(asker.prompts.describe, reel, [frame], size)
        usage.add(request.tokens_in, describe.USUAL_TOKENS, 0)
    for window in propose.windows(len(frames)):
        times = reel.times[frames[window]].tolist()
        request = propose.propose_request(asker.prompts.propose, times, [USUAL_LINE] * len(times))
        usage.add(request.tokens_in, propose.USUAL_TOKENS, 0)


def savings(footage: Path, cache: Path) -> None:
    space = Workspace.at(cache / "mining")
    make_shards(Source(footage, "folder"), space.root, progress=False)
    asker = Asker(
        space,
        Llm(LlmSettings(), space.replies),
        read_prompts(None),
        MineSettings.frames_per_request,
    )
    videos, plain, n = stored_footage(space, None), Usage(), Counter()
    for video in videos:
        reel, surveyed_frames = surveyed(space, video)
        every_frame(asker, reel, plain)
        detections = Detections(space, video, reel, DETR, (), DETR.load().confidence)
        scene, looked = Scene(reel, surveyed_frames, DETR.load().confidence, 1.5), set()

        def look(frames, looked=looked, detections=detections):
            looked.update(frames)
            return detections(frames)

        ours = [c for c in joined(list(search(look, scene, toddler_nouns()))) if c.verified]
        endings, _ = find_endings(detections, scene, toddler_nouns(), range(len(reel.times)))
        dense = [c for c in joined([as_clip(ending, scene) for ending in endings]) if c.verified]
        detections.save()
        n.update(calls=len(looked), frames=len(reel.times), ours=len(ours), dense=len(dense))
        sent = reel.times[surveyed_frames.each_second(reel.times)]
        for seen_from, seen_to, gone_from, gone_to in KNOWN.get(video.name, ()):
            n["known"] += 1
            n["shown"] += all(
                ((a <= sent) & (sent <= b)).any()
                for a, b in ((seen_from, seen_to), (gone_from, gone_to))
            )
            for name, clips in (("ours known", ours), ("dense known", dense)):
                n[name] += any(seen_to - 0.5 <= c.event_s <= gone_from + 0.5 for c in clips)

    usage, hours = asker.estimate(videos), sum(video.hours for video in videos)
    pairs = {
        "requests": (usage.requests, plain.requests),
        "tokens (estimated)": [u.tokens_in + u.tokens_out for u in (usage, plain)],
        "detector calls": (n["calls"], n["frames"]),
    }
    rows = [
        [k, f"{a / hours:,.0f}", f"{b / hours:,.0f}", f"{b / a:.2f}"] for k, (a, b) in pairs.items()
    ]
    rows += [
        [f"of {n['known']} known events, shown to the LLM", n["shown"], n["known"], ""],
        [f"of {n['known']} known events, found by DETR", n["ours known"], n["dense known"], ""],
        ["verified clips in all", n["ours"], n["dense"], ""],
    ]
    print_table("per hour of real footage", ["", "headcam", "every frame", "ratio"], rows)


def run(footage: Path, cache: Path) -> None:
    data = footage.parent
    real = score_scenes(data, range(1, 168, 2), DETR.load())
    rows = [
        _scene_row("simulated, used for tuning", score_scenes(data, range(0, 420, 2))),
        _scene_row("simulated, held out", score_scenes(data, range(1, 420, 2))),
        _scene_row("DETR, held out", real),
    ]
    header = ["Detections", "Scenes", "Events", "Precision", "Recall", "Direction", "Kind", "Mover"]
    print_table("composed scenes", header, rows)
    print(f"DETR is twice sure of the object before {real['detected']} of its events.")
    savings(footage, cache)

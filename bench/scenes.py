"""Scenes with known answers: COCO's cut-out objects over real frames, under a moving camera."""

import io
import json
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import av
import numpy as np
from PIL import Image, ImageDraw, ImageFilter

from headcam.mining.words import normalise_name
from headcam.models.detector import Detection
from headcam.pipelines.footage import Reel
from headcam.schemas.labels import DIRECTIONS

SIZE, FPS, SECONDS = np.array([340, 256]), 5, 8
EVENTS = ("leaves", "head turns", "goes behind", "is covered")
NEGATIVES = ("detector drops it", "brief cover", "half covered", "glance", "lights out", "wanders")
CLASSES = {"bottle", "cat", "dog", "bird", "clock", "teddy bear", "bus", "car", "stop sign"}
CLASSES |= {"zebra", "elephant", "giraffe", "motorcycle", "fire hydrant", "vase", "toilet", "cow"}


@dataclass
class Composed:
    plot: str
    name: str
    reel: Reel
    truth: tuple[str, str | None, str, float] | None
    """Kind, direction, what moved, and the time at which under a third of it is left."""
    simulated: dict[int, list[Detection]]


@cache
def materials(data: Path, half: int):
    """Even and odd scenes share no object and no background."""
    cutouts = []
    for split in ("train2017", "val2017"):
        coco = json.loads((data / "coco" / "annotations" / f"instances_{split}.json").read_text())
        names = {category["id"]: category["name"] for category in coco["categories"]}
        for thing in coco["annotations"]:
            x, y, width, height = thing["bbox"]
            path = data / "coco" / split / f"{thing['image_id']:012d}.jpg"
            is_whole = not thing["iscrowd"] and len(thing["segmentation"]) == 1
            is_fit = min(width, height) > 40 and thing["area"] > 0.45 * width * height
            if names[thing["category_id"]] in CLASSES and is_whole and is_fit and path.exists():
                image = Image.open(path).convert("RGB")
                mask = Image.new("L", image.size)
                ImageDraw.Draw(mask).polygon(thing["segmentation"][0], 255)
                image.putalpha(mask)
                name = normalise_name(names[thing["category_id"]])
                cutouts.append((name, image.crop((x, y, x + width, y + height))))
    backgrounds = []
    for path in sorted((data / "footage").glob("ego*.mp4"))[half::2]:
        with av.open(path) as video:
            backgrounds.append(next(video.decode(video=0)).to_image())
    covers = sorted((data / "clothing" / "train").glob("*/*"))[half::14]
    return cutouts[half::2], backgrounds, [Image.open(path).convert("RGB") for path in covers]


def _ramp(times, start, seconds):
    return np.clip((times - start) / seconds, 0, 1)[:, None]


def _script(plot, chance, times, size):
    """The paths of the object, the cover and the camera, the cover's size, and the answer."""
    start, point = chance.uniform(2.6, 3.6), int(chance.integers(8))
    heading = np.rint([np.sin(point * np.pi / 4), -np.cos(point * np.pi / 4)])
    unit, direction = heading / np.hypot(*heading), DIRECTIONS[point]
    thing = SIZE * chance.uniform(0.42, 0.58, 2) + 0 * times[:, None]
    camera, cover, cover_size = 0 * thing, None, size * chance.uniform(1.5, 1.8) + 20
    way = heading * (SIZE * 0.62 + size * 0.7) + chance.normal(0, 10, 2)
    answer = None
    if plot == "leaves":
        thing += way * _ramp(times, start, chance.uniform(0.6, 2.4)) ** chance.uniform(1, 2)
        answer = ("exit", direction, "object")
    elif plot == "head turns":
        camera -= way * (1 - np.cos(np.pi * _ramp(times, start, chance.uniform(1, 2.4)))) / 2
        answer = ("exit", direction, "head")
    elif plot == "goes behind":
        length = ((cover_size + size) / 2 / (np.abs(unit) + 1e-9)).min() + 25
        thing -= unit * length * 0.4
        cover = thing + unit * length
        thing += unit * length * _ramp(times, start, chance.uniform(0.9, 2.2))
        answer = ("occluded", direction, "object")
    elif plot == "is covered":
        cover = thing + way * 1.3 * (1 - _ramp(times, start - 0.6, chance.uniform(1, 2.4)))
        answer = ("occluded", None, "none")
    elif plot == "brief cover":
        cover = thing + way * 1.3 * (1 - 2 * _ramp(times, start, chance.uniform(1, 2)))
    elif plot == "half covered":
        side = np.eye(2)[point % 2] * (1 if point < 4 else -1)
        cover = thing + side * (cover_size / 2 + 260 * (1 - _ramp(times, start, 1.5)))
    elif plot == "glance":
        camera -= way * np.sin(np.pi * _ramp(times, start, 1.6)) ** 2
    elif plot == "wanders":
        thing += heading * (SIZE - size) * 0.4 * _ramp(times, start, chance.uniform(0.6, 2))
    sway = chance.uniform(0, 9, 2) * np.sin(times[:, None] * chance.uniform(0.6, 3, 2) + point)
    return (
        thing,
        cover,
        camera + sway + chance.normal(0, 1.2, thing.shape),
        cover_size,
        answer,
        start,
    )


def compose(data: Path, number: int) -> Composed:
    """Even numbers were used to tune the tracker; odd ones were not."""
    chance, times = np.random.default_rng(number), np.arange(SECONDS * FPS) / FPS
    cutouts, backgrounds, covers = materials(data, number % 2)
    plots = (*EVENTS, *EVENTS, *NEGATIVES)
    plot = plots[number // 2 % len(plots)]
    name, cutout = cutouts[chance.integers(len(cutouts))]
    size = np.rint(np.array(cutout.size) * chance.uniform(60, 95) / max(cutout.size)).astype(int)
    cutout = cutout.resize(tuple(size), Image.LANCZOS)
    thing, cover, camera, cover_size, answer, start = _script(plot, chance, times, size)
    patch = (
        covers[chance.integers(len(covers))].resize(tuple(cover_size.astype(int))).convert("RGBA")
    )
    margin = np.abs(camera).max(0) + 20
    world = backgrounds[chance.integers(len(backgrounds))].resize(
        tuple((SIZE + 2 * margin).astype(int))
    )
    things = [thing]
    corners = [SIZE * (x, y) for x in (0.2, 0.8) for y in (0.25, 0.75)]
    ways = np.concatenate([thing] if cover is None else [thing, cover])
    free = [c for c in corners if (np.abs(ways - c) > (cover_size + size) / 2.2).any(1).all()]
    if free and plot not in ("head turns", "lights out") and chance.random() < 0.6:
        things.append(free[chance.integers(len(free))] + 0 * thing)  # its twin, which stays

    jpgs, sights, roll = [], [], chance.uniform(0, 2.5) * np.sin(times * chance.uniform(1, 2))
    for n, time_s in enumerate(times):
        corner = np.rint(margin + camera[n]).astype(int)
        frame = world.crop(np.r_[corner, corner + SIZE].tolist()).convert("RGB")
        ids = Image.new("L", frame.size)
        layers = [(cutout, path[n]) for path in things] + (
            [] if cover is None else [(patch, cover[n])]
        )
        for label, (layer, place) in enumerate(layers, 1):
            at = tuple(np.rint(place - camera[n] - np.array(layer.size) / 2).astype(int))
            frame.paste(layer, at, layer)
            ids.paste(label, at, layer.getchannel("A").point(lambda alpha: 255 * (alpha > 127)))
        frame = frame.rotate(roll[n], Image.BILINEAR, fillcolor=(110, 110, 110))
        ids = np.asarray(ids.rotate(roll[n]))
        blur = np.abs(camera[n] - camera[max(n - 1, 0)]) / 25
        pixels = np.asarray(frame.filter(ImageFilter.BoxBlur(tuple(blur))), float)
        light = 0.06 if plot == "lights out" and time_s > start else 1 + 0.04 * np.sin(time_s)
        pixels = (pixels * light + chance.normal(0, 2, (*pixels.shape[:2], 1))).clip(0, 255)
        Image.fromarray(pixels.astype(np.uint8)).save(jpg := io.BytesIO(), "JPEG", quality=90)
        jpgs.append(jpg.getvalue())
        sights.append([(ids == label) & (light > 0.5) for label in range(1, len(things) + 1)])

    area = (np.asarray(cutout)[..., 3] > 127).sum()
    gone = [time_s for time_s, seen in zip(times, sights, strict=True) if seen[0].sum() < area / 3]
    blind = (times > start) & (times < start + chance.uniform(2, 5)) & (plot == "detector drops it")
    simulated = _simulate(chance, name, sights, area, blind)
    reel = Reel(times, list(range(len(times))), jpgs.__getitem__)
    return Composed(plot, name, reel, answer and (*answer, gone[0]), simulated)


def _simulate(chance, name, sights, area, blind) -> dict[int, list[Detection]]:
    """A detector that needs 30–60% of an object, misses up to 1 in 4, jitters and imagines."""
    needed, flicker, found = chance.uniform(0.3, 0.6), chance.uniform(0.03, 0.25), {}
    for frame, masks in enumerate(sights):
        found[frame] = []
        for number, mask in enumerate(masks):
            share = mask.sum() / area
            if share > needed and chance.random() > flicker and not (number == 0 and blind[frame]):
                rows, columns = np.nonzero(mask)
                box = np.array([[columns.min(), rows.min()], [columns.max() + 1, rows.max() + 1]])
                box = (box + chance.normal(0, 0.03, (2, 2)) * (box[1] - box[0])) / SIZE
                score = min(0.35 + 0.5 * share + chance.normal(0, 0.12), 1)
                found[frame].append(Detection(name, score, tuple(box.clip(0, 1).flat)))
        if chance.random() < 0.1:
            corner = chance.uniform(0, 0.8, 2)
            found[frame].append(
                Detection(name, chance.uniform(0.2, 0.7), (*corner, *(corner + 0.2)))
            )
    return found

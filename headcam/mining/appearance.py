"""Look for an object by its pixels. A detector that has lost it cannot say that it is gone."""

from collections.abc import Iterator

import numpy as np
from PIL import Image

from headcam.mining.survey import Values
from headcam.mining.tracks import Hit, Scene, Track, overlap, own_velocity

_SIDE = 28  # of a template, in pixels
_WHOLE = np.array([[0.04, 0.04], [0.96, 0.96]])
_HALVES = np.array([[[0, 0], [0.4, 1]], [[0.6, 0], [1, 1]], [[0, 0], [1, 0.4]], [[0, 0.6], [1, 1]]])
_SIMILAR, _SAME, _SAME_HALF = 0.45, 0.7, 0.8


def whole_views(track: Track) -> list[Hit]:
    """The last detections that show about the whole object."""
    hits = [hit for hit in track.within(2 + track.carried_s) if hit.score]
    areas = [hit.size.prod() for hit in hits]
    usual = sorted(areas)[len(areas) * 3 // 4]
    return [hit for hit, area in zip(hits, areas, strict=True) if area >= 0.85 * usual]


def locate(track: Track, others: list[Track], frame: int, scene: Scene) -> Values | None:
    """Its box in that frame, if it is to be seen near where it should be."""
    view, last, camera = whole_views(track)[-1], track.hits[-1], scene.survey.camera
    head, elapsed_s = camera[frame] - camera[last.frame], scene.reel.times[frame] - last.time_s
    own = own_velocity(track.within(0.4), scene) * elapsed_s
    places = last.centre + np.array([head, head + own, (0, 0)])
    reach = view.size / 2 + (0.15 + 0.25 * min(abs(elapsed_s), 1)) / scene.square
    area = np.array([places.min(0) - reach, places.max(0) + reach])
    return _find(view, _WHOLE, _SAME, area, _taken(track, others, frame, scene), frame, scene)


def is_partly_in_view(track: Track, others: list[Track], frame: int, scene: Scene) -> bool:
    # An early view: if the object has moved since, the background in its box will not match.
    view, last, camera = whole_views(track)[0], track.hits[-1], scene.survey.camera
    place = last.box + camera[frame] - camera[last.frame]
    area = place + np.outer([-1, 1], 0.15 * view.size + 0.04 / scene.square)
    taken = _taken(track, others, frame, scene)
    found = (_find(view, half, _SAME_HALF, area, taken, frame, scene) for half in _HALVES)
    return any(box is not None for box in found)


def looks_much_the_same(track: Track, frame: int, scene: Scene) -> bool:
    """A lenient match, and so only at the very place where it was."""
    view, last, camera = whole_views(track)[0], track.hits[-1], scene.survey.camera
    centre = last.centre + camera[frame] - camera[last.frame]
    area = centre + np.outer([-1, 1], 0.6 * view.size + 0.05 / scene.square)
    return _find(view, _WHOLE, _SIMILAR, area, [], frame, scene) is not None


def _taken(track: Track, others: list[Track], frame: int, scene: Scene) -> list[Values]:
    """Where its fellows are: things of one class often look alike."""
    boxes, camera = [], scene.survey.camera
    for other in others:
        nearest = min(other.hits, key=lambda hit: abs(hit.frame - frame))
        box = nearest.box + camera[frame] - camera[nearest.frame]
        is_older = (
            other.hits[0].frame <= track.hits[-1].frame
        )  # a later one may be this very object
        if other.hits[0] is not track.hits[0] and is_older and abs(nearest.frame - frame) <= 15:
            boxes.append(box)
    return boxes


def _find(
    view: Hit,
    part: Values,
    least: float,
    area: Values,
    taken: list[Values],
    frame: int,
    scene: Scene,
) -> Values | None:
    """The object's box, if that part of it shows in the area of the frame."""
    area = (np.rint(area * 32) / 32).clip(0, 1)
    key = (view.frame, frame, np.concatenate([view.box, part, area, *taken]).tobytes())
    if key not in scene.searches:
        places = _places(view, part, least, area, frame, scene)
        free = (box for box in places if all(overlap(box, other) < 0.6 for other in taken))
        best = next(free, None)
        if best is not None and _was_there_before(view, part, least, best, frame, scene):
            best = None
        scene.searches[key] = best
    return scene.searches[key]


def _was_there_before(
    view: Hit, part: Values, least: float, box: Values, frame: int, scene: Scene
) -> bool:
    """Whether that place looked much the same while the object was elsewhere."""
    place = box + scene.survey.camera[view.frame] - scene.survey.camera[frame]
    if overlap(place, view.box) > 0.5:
        return False
    area = (place + np.outer([-1, 1], 0.2 * view.size)).clip(0, 1)
    return any(
        overlap(b, view.box) < 0.5
        for b in _places(view, part, least - 0.1, area, view.frame, scene)
    )


def _places(
    view: Hit, part: Values, least: float, area: Values, frame: int, scene: Scene
) -> Iterator[Values]:
    source, target = scene.reel.image(view.frame), scene.reel.image(frame)
    pixels = np.array(source.shape[1::-1])
    scale = pixels * min(_SIDE / (view.size * pixels).prod() ** 0.5, 1)
    box = view.box[0] + part * view.size
    template, search = _cut(source, box, scale), _cut(target, area, scale)
    if template is None or search is None or min(np.subtract(search.shape, template.shape)) < 0:
        return
    likeness = _likeness(template, search)
    rows, columns = np.nonzero(likeness >= least)
    for best in np.argsort(-likeness[rows, columns])[:100]:
        corner = area[0] + np.array([columns[best], rows[best]]) / scale
        yield (view.box + corner - box[0]).clip(0, 1)


def _cut(image: Values, box: Values, scale: Values) -> Values | None:
    width, height = np.rint((box[1] - box[0]) * scale).astype(int).tolist()
    if min(width, height) < 3:
        return None
    left, top, right, bottom = (box.clip(0, 1) * image.shape[1::-1]).flatten().tolist()
    cut = Image.fromarray(image).resize(
        (width, height), Image.Resampling.BILINEAR, (left, top, right, bottom)
    )
    return np.asarray(cut, np.float64)


def _likeness(template: Values, search: Values) -> Values:
    """At each place: 1, less the squared difference over the sum of both patches' variations."""
    height, width = template.shape[:2]

    def sums(values: Values) -> Values:
        total = np.pad(values.cumsum(0).cumsum(1), ((1, 0), (1, 0), (0, 0)))
        rows = total[height:] - total[:-height]
        return np.asarray(rows[:, width:] - rows[:, :-width])

    shape = search.shape[:2]
    spectra = np.fft.rfft2(search, axes=(0, 1)) * np.fft.rfft2(template, shape, (0, 1)).conj()
    products = np.fft.irfft2(spectra.sum(-1), shape)[
        : shape[0] - height + 1, : shape[1] - width + 1
    ]
    squares, count = sums(search**2).sum(-1), height * width
    difference = squares - 2 * products + (template**2).sum()
    variation = squares - (sums(search) ** 2).sum(-1) / count + template.var((0, 1)).sum() * count
    return np.asarray(1 - difference / (variation + count))

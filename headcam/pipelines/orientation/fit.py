"""Judge each file by a linear fit to the others, most of which are the right way up."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from headcam.pipelines.orientation.features import Features

LEAST_FILES = 8
_LEAST_DAYS, _MOST_FOLDS = 5, 40
_RIDGE, _ROUNDS = 0.3, 3


class Bar(NamedTuple):
    """What makes a file clearly the exception."""

    against: float
    """Its score is at least this far below 0, where a usual file has 1."""
    spreads: float
    """And this many standard deviations below the usual file's."""
    strangeness: float
    """Once turned, it is no further from the mean than this many times the usual distance."""


# Simple features can be very sure, and wrong, about a scene that is unlike all others.
PLAIN, BACKBONE = Bar(0.3, 3.0, 2.0), Bar(0.15, 2.5, np.inf)
_MOST_SPREAD, _MOST_AGAINST = 0.8, 0.34


class Verdicts(NamedTuple):
    scores: NDArray[np.float64]
    is_exception: NDArray[np.bool_]
    is_reliable: bool
    """False if the fit cannot tell up from down in this collection. None is an exception then."""


def judge(
    features: Sequence[Features], days: Sequence[str], is_known: Sequence[bool], bar: Bar
) -> Verdicts:
    """Files of one day show one scene, and may be wrong together, so they are left out together."""
    groups = np.unique(days, return_inverse=True)[1]
    folds = (groups if groups.max() + 1 >= _LEAST_DAYS else np.arange(len(days))) % _MOST_FOLDS
    scale = np.sqrt(np.mean([(f**2).mean(0) for f in features], 0) * features[0].shape[1]) + 1e-9
    frames = [(f / scale).astype(np.float64) for f in features]
    means, members = np.array([f.mean(0) for f in frames]), [folds == n for n in set(folds)]
    moments = [
        sum(frames[i].T @ frames[i] / len(frames[i]) for i in np.flatnonzero(m)) for m in members
    ]
    total, whitened = np.sum(moments, 0), np.empty_like(means)
    for inside, moment in zip(members, moments, strict=True):
        others = total - moment + _RIDGE * (~inside).sum() * np.eye(len(scale))
        whitened[inside] = np.linalg.solve(others, means[inside].T).T

    signs, scores, distances = np.ones(len(means)), np.zeros(len(means)), np.zeros(len(means))
    for _ in range(_ROUNDS):  # each fit has the suspects of the one before turned
        for inside in members:
            pull = signs[~inside] @ means[~inside]
            scores[inside] = whitened[inside] @ pull
            righted = means[inside] * np.sign(scores[inside, None])
            distances[inside] = np.linalg.norm(righted - pull / (~inside).sum(), axis=1)
        signs = np.where((scores < 0) & ~np.array(is_known), -1.0, 1.0)
        if (signs < 0).mean() > _MOST_AGAINST:
            return Verdicts(
                scores / (np.abs(scores).mean() + 1e-12), np.zeros(len(signs), bool), False
            )

    scores /= max(np.median(scores), 1e-12)
    spread = 1.4826 * np.median(np.abs(scores - 1))
    is_exception = (scores < -bar.against) & (1 - scores > bar.spreads * spread) & (signs < 0)
    is_exception &= distances <= bar.strangeness * (np.median(distances) + 1e-9)
    is_reliable = bool(spread < _MOST_SPREAD)
    return Verdicts(scores, is_exception & is_reliable, is_reliable)

"""How well masks agree: DAVIS's J and F (Perazzi et al., 2016), and mean IoU."""

import math

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

Mask = NDArray[np.bool_]
VOID = 255


def region_score(found: Mask, true: Mask) -> float:
    union = np.count_nonzero(found | true)
    return float(np.count_nonzero(found & true) / union) if union else 1.0


def contour_score(found: Mask, true: Mask) -> float:
    reach, edges = math.ceil(0.008 * math.hypot(*true.shape)), [_edge(found), _edge(true)]
    if not (edges[0].any() and edges[1].any()):
        return float(edges[0].any() == edges[1].any())
    (box,) = ndimage.find_objects((edges[0] | edges[1]).astype(np.uint8))
    precision, recall = (
        (ndimage.distance_transform_edt(~other[box])[own[box]] <= reach).mean()
        for own, other in (edges, edges[::-1])
    )
    return float(2 * precision * recall / (precision + recall)) if precision + recall else 0.0


def _edge(mask: Mask) -> Mask:
    """The pixels that differ from their neighbour to the right, below, or both."""
    wider = np.pad(mask, ((0, 1), (0, 1)), "edge")
    return np.asarray((mask != wider[:-1, 1:]) | (mask != wider[1:, :-1]) | (mask != wider[1:, 1:]))


def confusion(
    found: NDArray[np.integer], true: NDArray[np.integer], classes: int
) -> NDArray[np.int64]:
    pairs = true[true != VOID].astype(np.int64) * classes + found[true != VOID]
    return np.bincount(pairs, minlength=classes**2).reshape(classes, classes)


def mean_iou(counts: NDArray[np.int64]) -> float:
    """Over the classes that are in the truth or in the answers."""
    unions = counts.sum(0) + counts.sum(1) - counts.diagonal()
    return float((counts.diagonal()[unions > 0] / unions[unions > 0]).mean())

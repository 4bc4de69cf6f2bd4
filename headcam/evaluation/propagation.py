"""Label propagation (Jabri et al., 2020), with DINO's settings."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from itertools import product

import torch
import torch.nn.functional as F

EARLIER, REACH, TOP, TEMPERATURE = 7, 12, 5, 0.1
_TILE = 8


def spread_labels(frame: torch.Tensor, keys: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    """Each tile of the frame is compared only with the patches within its reach."""
    soft, corners = torch.empty_like(labels[0]), (range(0, n, _TILE) for n in frame.shape[:2])
    for corner in product(*corners):
        (rows, near_rows, far_y), (columns, near_columns, far_x) = (
            _spans(start, length, frame.device)
            for start, length in zip(corner, frame.shape, strict=False)
        )
        near = keys[:, near_rows, near_columns].flatten(0, 2)
        cosines = frame[rows, columns].flatten(0, 1) @ near.T
        too_far = (far_y[:, None, :, None] + far_x[None, :, None, :]).flatten(2).flatten(0, 1)
        cosines.view(len(cosines), len(keys), -1).add_(too_far[:, None])
        best, places = cosines.topk(min(TOP, len(near)))
        theirs = labels[:, near_rows, near_columns].flatten(0, 2)[places]
        mixed = ((best / TEMPERATURE).softmax(1)[..., None] * theirs).sum(1)
        soft[rows, columns] = mixed.view(len(far_y), len(far_x), -1)
    return soft


def propagate(
    maps: Iterable[torch.Tensor],
    first: torch.Tensor,
    spread: Callable[..., torch.Tensor] = spread_labels,
) -> Iterator[torch.Tensor]:
    """From each frame's features, channels first, and the first mask to the later masks."""
    frames = (F.normalize(each.permute(1, 2, 0), dim=-1).contiguous() for each in maps)
    start = next(frames)
    small = F.interpolate(first[None, None].to(start), start.shape[:2], mode="nearest-exact")
    origin = (start, F.one_hot(small[0, 0].long(), int(first.max()) + 1).to(start))
    recent: deque[tuple[torch.Tensor, torch.Tensor]] = deque(maxlen=EARLIER)
    for frame in frames:
        keys, labels = (torch.stack(each) for each in zip(origin, *recent, strict=True))
        recent.append((frame, soft := spread(frame, keys, labels)))
        large = F.interpolate(soft.permute(2, 0, 1)[None], first.shape, mode="bilinear")[0]
        large = large - large.amin((1, 2), keepdim=True)
        yield (large / large.amax((1, 2), keepdim=True).clamp(min=1e-12)).max(0).indices


def _spans(start: int, length: int, device: torch.device) -> tuple[slice, slice, torch.Tensor]:
    """Along one axis: the tile, all that it reaches, and minus infinity for pairs too far apart."""
    own = slice(start, min(start + _TILE, length))
    near = slice(max(start - REACH, 0), min(own.stop + REACH, length))
    places = torch.arange(length, device=device)
    return own, near, torch.where((places[own, None] - places[near]).abs() > REACH, -torch.inf, 0)

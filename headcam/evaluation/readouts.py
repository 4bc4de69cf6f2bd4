"""Classifiers on fixed features. They choose their settings on the last rows given."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F

PENALTIES = (1e-2, 1e-1, 1e-3, 1e-5)
NEIGHBOURS = (10, 20, 5, 1, 100)
"""In both, the earliest wins a tie."""
_BATCH, _LEAST_STEPS, _ROWS = 1024, 300, 8192

Say = Callable[[str, int, int], None]


class Linear(NamedTuple):
    """One or more classifiers, side by side."""

    weight: torch.Tensor
    bias: torch.Tensor

    def __call__(self, vectors: torch.Tensor) -> torch.Tensor:
        """Logits by row, classifier and class."""
        flat = F.linear(vectors.to(self.bias), self.weight.flatten(0, 1), self.bias.flatten())
        return flat.view(len(vectors), *self.bias.shape)

    def guesses(self, vectors: torch.Tensor) -> torch.Tensor:
        found = torch.empty(len(vectors), len(self.bias), dtype=torch.long)
        for start in range(0, len(vectors), _ROWS):
            found[start : start + _ROWS] = self(vectors[start : start + _ROWS]).argmax(-1)
        return found


def accuracy(guesses: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    """For each column of guesses."""
    return (guesses == labels[:, None]).double().mean(0)


def fit_linear(
    vectors: torch.Tensor,
    labels: torch.Tensor,
    classes: int,
    penalties: Sequence[float],
    epochs: int,
    device: str,
    say: Say,
) -> Linear:
    """Logistic regression on standardised features, for all the L2 penalties in one pass."""
    parts, count, width = torch.split(vectors, _ROWS), *vectors.shape
    # Running sums: a list of small results would pin each large temporary's place in the heap.
    mean = sum((part.float().sum(0) for part in parts), torch.zeros(width)) / count
    variance = sum(((part - mean).square().sum(0) for part in parts), torch.zeros(width)) / count
    mean, scale = mean.to(device), (variance + 1e-4 * variance.mean() + 1e-12).rsqrt().to(device)
    weight = torch.zeros(len(penalties), classes, width, device=device, requires_grad=True)
    bias = torch.zeros(len(penalties), classes, device=device, requires_grad=True)
    optimiser, decay = torch.optim.Adam([weight, bias], fused=True), bias.new_tensor(penalties)

    batches, chance = -(-count // _BATCH), torch.Generator().manual_seed(0)
    steps = max(epochs * batches, _LEAST_STEPS)
    rows: list[torch.Tensor] = []
    for step in range(steps):
        rows = rows or list(torch.randperm(count, generator=chance).tensor_split(batches))
        batch = rows.pop()
        logits = Linear(weight, bias)((vectors[batch].to(device) - mean) * scale)
        wanted = labels[batch].to(device).repeat_interleave(len(penalties))
        optimiser.zero_grad()
        loss = F.cross_entropy(logits.flatten(0, 1), wanted) * len(penalties)
        (loss + decay @ weight.square().sum((1, 2)) / 2).backward()  # type: ignore[no-untyped-call]
        optimiser.param_groups[0]["lr"] = (1 + math.cos(math.pi * step / steps)) * 0.1 / width**0.5
        optimiser.step()
        say("fitting", step, steps)
    plain = weight.detach() * scale
    return Linear(plain, bias.detach() - plain @ mean)


def validated_linear(
    vectors: torch.Tensor,
    labels: torch.Tensor,
    held: int,
    classes: int,
    epochs: int,
    device: str,
    say: Say,
) -> tuple[Linear, float]:
    """With the penalty that does best on the last `held` rows, fitted again on all."""
    best = PENALTIES[0]
    if held:
        trials = fit_linear(
            vectors[:-held], labels[:-held], classes, PENALTIES, epochs, device, say
        )
        best = PENALTIES[accuracy(trials.guesses(vectors[-held:]), labels[-held:]).argmax()]
    return fit_linear(vectors, labels, classes, [best], epochs, device, say), best


def votes(
    vectors: torch.Tensor,
    labels: torch.Tensor,
    asked: torch.Tensor,
    ks: Sequence[int],
    classes: int,
    device: str,
) -> torch.Tensor:
    """By row, k and class: DINO's k-NN, with cosines at a temperature of 0.07."""
    queries, most = F.normalize(asked.to(device).float()), max(ks)
    best, theirs = queries.new_empty(len(asked), 0), labels.new_empty(len(asked), 0).to(device)
    for start in range(0, len(vectors), _ROWS):
        cosines = queries @ F.normalize(vectors[start : start + _ROWS].to(device).float()).T
        cosines, rows = cosines.topk(min(most, cosines.shape[1]))
        best, theirs = (
            torch.cat([best, cosines], 1),
            torch.cat([theirs, labels[start : start + _ROWS].to(device)[rows]], 1),
        )
        best, order = best.topk(min(most, best.shape[1]))
        theirs = theirs.gather(1, order)
    weights, empty = (best / 0.07).exp(), best.new_zeros(len(asked), classes)
    return torch.stack([empty.scatter_add(1, theirs[:, :k], weights[:, :k]) for k in ks], 1)


def neighbours_guesses(
    vectors: torch.Tensor,
    labels: torch.Tensor,
    asked: torch.Tensor,
    ks: Sequence[int],
    device: str,
    say: Say,
) -> torch.Tensor:
    found, classes = [], int(labels.max()) + 1
    for start in range(0, len(asked), 4096):
        found.append(
            votes(vectors, labels, asked[start : start + 4096], ks, classes, device)
            .argmax(-1)
            .cpu()
        )
        say("neighbours", start, len(asked))
    return torch.cat(found)

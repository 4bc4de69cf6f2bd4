import json
from contextlib import suppress

import torch


def logged(out):
    with suppress(FileNotFoundError):
        return list(map(json.loads, (out / "metrics.jsonl").read_text().split("\n")[:-1]))
    return []


def weights(out):
    return torch.load(out / "checkpoint.pt")["model"]

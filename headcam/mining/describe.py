"""Requests for a caption and a list of objects for each of several frames."""

from functools import partial
from string import Template
from typing import Any, NamedTuple

from pydantic import BaseModel

from headcam.mining.footage import Reel
from headcam.mining.words import is_object, normalise_name
from headcam.models.llm_request import BadReplyError, Picture, Request, strict_object

USUAL_TOKENS = 45
"""Of one frame's description."""
_MAX_CAPTION, _MAX_OBJECTS = 300, 12


class Description(NamedTuple):
    caption: str
    objects: tuple[str, ...]


class _Frame(BaseModel):
    frame: int
    caption: str
    objects: list[str]


class _Reply(BaseModel):
    frames: list[_Frame]


def describe_request(
    prompt: Template, reel: Reel, frames: list[int], size: tuple[int, int]
) -> Request[list[Description]]:
    count = len(frames)
    parts: list[str | Picture] = [prompt.safe_substitute(count=count)]
    for number, frame in enumerate(frames, 1):
        parts += [
            f"Frame {number}:",
            Picture(reel.checksums[frame], *size, partial(reel.jpg, frame)),
        ]
    described = strict_object(
        frame={"type": "integer", "enum": list(range(1, count + 1))},
        caption={"type": "string", "maxLength": 120},
        objects={"type": "array", "items": {"type": "string", "maxLength": 30}, "maxItems": 6},
    )
    listed = {"type": "array", "items": described, "minItems": count, "maxItems": count}
    tokens = USUAL_TOKENS * count + 20
    return Request(parts, strict_object(frames=listed), partial(_check, count), tokens)


def _check(count: int, reply: Any) -> list[Description]:
    frames = sorted(_Reply.model_validate(reply).frames, key=lambda frame: frame.frame)
    if [frame.frame for frame in frames] != list(range(1, count + 1)):
        raise BadReplyError(f"it must have the frames 1 to {count}, each once")
    return [
        Description(
            " ".join(frame.caption.encode(errors="replace").decode().split())[:_MAX_CAPTION],
            tuple(
                dict.fromkeys(filter(is_object, map(normalise_name, frame.objects[:_MAX_OBJECTS])))
            ),
        )
        for frame in frames
    ]

"""A question to a model, and the check of its reply."""

import base64
import json
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Generic, NamedTuple, TypeVar

from pydantic import ValidationError

from headcam.models.reply_store import Reply
from headcam.schemas.fingerprint import fingerprint

Answer = TypeVar("Answer")

_CHARACTERS_IN_A_TOKEN = 4
_TOKENS_IN_A_PATCH = 1.62  # of 32 × 32 pixels, as gpt-4.1-mini counts
_AGAIN = "The last reply could not be used ({why}). Reply again, briefly, with the JSON only."


class Picture(NamedTuple):
    checksum: int
    width: int
    height: int
    jpg: Callable[[], bytes]
    """Called only if the request is sent."""


class BadReplyError(Exception):
    """The argument says what is wrong with the reply."""


@dataclass(frozen=True)
class Request(Generic[Answer]):
    parts: Sequence[str | Picture]
    schema: dict[str, Any]
    check: Callable[[Any], Answer]
    """From the reply's JSON to the answer. Raises `BadReplyError` or `ValidationError`."""
    usual_tokens: int
    """Of a reply. A first try may take three times as many."""

    @cached_property
    def key(self) -> str:
        return fingerprint(
            self.schema, [p if isinstance(p, str) else p.checksum for p in self.parts]
        )

    @cached_property
    def tokens_in(self) -> int:
        """An estimate."""
        text = json.dumps(self.schema) + "".join(p for p in self.parts if isinstance(p, str))
        pictures = (p for p in self.parts if isinstance(p, Picture))
        patches = sum(math.ceil(p.width / 32) * math.ceil(p.height / 32) for p in pictures)
        return round(len(text) / _CHARACTERS_IN_A_TOKEN + patches * _TOKENS_IN_A_PATCH)

    def messages(self, complaint: str) -> list[dict[str, Any]]:
        parts = [*self.parts, *([_AGAIN.format(why=complaint)] if complaint else [])]
        return [{"role": "user", "content": list(map(_content, parts))}]

    def answer(self, reply: Reply) -> Answer:
        if reply.ending != "stop":
            raise BadReplyError("refused" if reply.ending == "refusal" else "cut off at the limit")
        # Servers that ignore the schema leave thoughts, fences or a sentence around the JSON.
        text = reply.text.rpartition("</think>")[2]
        try:
            return self.check(json.JSONDecoder().raw_decode(text, text.index("{"))[0])
        except ValidationError as errors:
            error = errors.errors()[0]
            raise BadReplyError(f"{'.'.join(map(str, error['loc']))}: {error['msg']}") from None
        except (ValueError, RecursionError):
            raise BadReplyError("not JSON") from None


def _content(part: str | Picture) -> dict[str, Any]:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    url = f"data:image/jpeg;base64,{base64.b64encode(part.jpg()).decode()}"
    return {"type": "image_url", "image_url": {"url": url}}


def strict_object(**fields: dict[str, Any]) -> dict[str, Any]:
    """A JSON schema as OpenAI's strict mode needs it: every field required, and no others."""
    rules = {"required": list(fields), "additionalProperties": False}
    return {"type": "object", "properties": fields, **rules}

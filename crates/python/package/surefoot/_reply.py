"""Replies, whole or as they come."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from . import _native
from ._info import Device


@dataclass(frozen=True)
class ToolCall:
    """A call of a tool that a reply makes."""

    id: str
    """The `tool_call_id` of the message that has its result."""
    name: str
    arguments: str
    """The text of a JSON object."""
    is_whole: bool
    """False if the reply was cut short within the arguments."""


@dataclass(frozen=True)
class Logprob:
    """How likely the model found a token, before any penalty, temperature or schema."""

    token: int
    bytes: bytes
    """Its text, which may be only part of a character, or the name of a special token."""
    logprob: float
    top: list[Logprob]
    """The likeliest tokens in its place, best first."""

    @property
    def text(self) -> str:
        return self.bytes.decode(errors="replace")


def logprob_of(token: int, spelling: bytes, logprob: float, top: Sequence[Any]) -> Logprob:
    return Logprob(token, spelling, logprob, [logprob_of(*other) for other in top])


@dataclass(frozen=True)
class Event:
    """One more part of a reply. Its kind says which of the other fields it has."""

    kind: Literal["reasoning", "answer", "tool_call", "tool_arguments", "logprob", "end"]
    text: str
    """More of the reasoning, of the answer or of a call's arguments."""
    index: int | None
    """For `tool_call` and `tool_arguments`: the call's place among the reply's."""
    id: str | None
    name: str | None
    logprob: Logprob | None
    finish_reason: str | None


@dataclass(frozen=True)
class Reply:
    """What a model wrote. Its string is its text."""

    text: str
    tokens: list[int] = field(repr=False)
    prompt_tokens: list[int] = field(repr=False)
    finish_reason: str
    """`stop`, `length` or `context`."""
    seed: int
    prefill_seconds: float
    decode_seconds: float
    device: Device
    reasoning: str | None = field(repr=False)
    """What the model thought first, if it did."""
    answer: str = field(repr=False)
    """The text that is neither thinking nor a call of a tool."""
    tool_calls: list[ToolCall] = field(repr=False, default_factory=list)
    logprobs: list[Logprob] = field(repr=False, default_factory=list)
    """One for each of `tokens`, if they were asked for."""
    cached_tokens: int = field(repr=False, default=0)
    reasoning_tokens: int = field(repr=False, default=0)
    """How many of `tokens` were drawn up to the end of the thinking."""
    stop_string: str | None = field(repr=False, default=None)
    """The one of `stop` that ended it."""
    has_described_tools: bool = field(repr=False, default=False)
    """The chat template has no tools, so they were described in the system message."""
    drafted: int = field(repr=False, default=0)
    """How many tokens were guessed ahead and verified."""
    accepted: int = field(repr=False, default=0)
    """How many of those were right."""

    @property
    def message(self) -> dict[str, Any]:
        """The reply as a turn of the conversation, with its thinking and its calls."""
        calls = [
            {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
            for call in self.tool_calls
        ]
        more = {"reasoning_content": self.reasoning, "tool_calls": calls}
        return {"role": "assistant", "content": self.answer} | {key: it for key, it in more.items() if it}

    def __str__(self) -> str:
        return self.text


def reply_of(fields: dict[str, Any], device: Device) -> Reply:
    calls = [ToolCall(*call) for call in fields.pop("tool_calls")]
    logprobs = [logprob_of(*scored) for scored in fields.pop("logprobs")]
    return Reply(**fields, device=device, tool_calls=calls, logprobs=logprobs)


class Stream(Iterator[str]):
    """The text of a reply, in pieces of whole characters. Closing or dropping it stops the work."""

    def __init__(self, native: _native.Stream, device: Device) -> None:
        self._native, self.device = native, device
        self._reply: Reply | None = None

    def __next__(self) -> str:
        if (piece := self._native.next()) is None:
            raise StopIteration
        return piece

    def events(self) -> Iterator[Event]:
        """The same reply with its thinking, answer, calls and log probabilities apart."""
        while fields := self._native.next_event():
            scored = fields.pop("logprob")
            yield Event(**fields, logprob=logprob_of(*scored) if scored else None)

    def result(self) -> Reply:
        """Waits for the end, and gives the whole reply."""
        self._reply = self._reply or reply_of(self._native.finish(), self.device)
        return self._reply

    def close(self) -> None:
        self._native.close()

    def __enter__(self) -> Stream:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

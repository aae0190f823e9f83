"""Models that generate, embed or rank."""

from __future__ import annotations

import json
import logging
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypedDict, TypeVar, overload

from . import _native
from ._info import Device, DeviceInfo, opened, request_for
from ._tensor import Tensor
from .errors import InputError, UsageError

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray
    from typing_extensions import Unpack

Messages = Sequence[Mapping[str, str]]
_Kind = TypeVar("_Kind")
_TASKS = {_native.Generator: "generate", _native.Embedder: "embed", _native.Reranker: "rerank"}


class Settings(TypedDict, total=False):
    """The keywords of `generate`, `chat` and `stream`: the flags of `surefoot run`. None is the default."""

    max_tokens: int | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    repeat_penalty: float | None
    presence_penalty: float | None
    frequency_penalty: float | None
    seed: int | None
    stop: str | Sequence[str] | None
    think: bool | None
    json_schema: str | Mapping[str, Any] | None


def _checked(settings: dict[str, Any]) -> dict[str, Any]:
    """The native module would refuse a negative count too, but not by name."""
    for name, value in settings.items():
        if isinstance(value, int) and value < 0 and not name.endswith("penalty"):
            raise UsageError(f"cannot use {name}={value}", "it is negative", "Leave it out for the default.")
    return settings


def _filled(settings: Mapping[str, Any], kind: type) -> dict[str, Any]:
    """Every keyword that `kind` has, with None for those that were left out."""
    known = kind.__annotations__
    if unknown := sorted(set(settings) - set(known)):
        raise TypeError(f"there is no keyword {unknown[0]!r}; there are {', '.join(known)}")
    return {**dict.fromkeys(known), **settings}


def _complete(settings: Settings) -> dict[str, Any]:
    stop, schema = settings.get("stop"), settings.get("json_schema")
    plain = {
        "stop": [stop] if isinstance(stop, str) else list(stop or []),
        "json_schema": json.dumps(schema) if isinstance(schema, Mapping) else schema,
    }
    return _checked(_filled(settings, Settings) | plain)


def _texts(texts: Iterable[str]) -> list[str]:
    listed = list(texts)
    for index, text in enumerate(listed):
        if not isinstance(text, str):
            why = f"it is {type(text).__name__}, not str"
            raise InputError(
                f"cannot use text {index}", why, "Drop or fill in what is missing, or convert it."
            )
    return listed


def _prompt(
    prompt: str | Messages, system: str | None, raw: bool
) -> tuple[str | None, list[tuple[str, str]]]:
    if raw:
        if system is not None or not isinstance(prompt, str):
            raise UsageError("cannot use raw", "messages need the chat template", "Give one text alone.")
        return prompt, []
    turns = [] if system is None else [("system", system)]
    for index, message in enumerate(
        [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    ):
        keys = (
            {key for key, value in message.items() if value is not None}
            if isinstance(message, Mapping)
            else None
        )
        if keys != {"role", "content"} or not all(isinstance(message[key], str) for key in keys):
            fix = "Give a dict of those two strings. For tools, use `surefoot serve`."
            raise InputError(
                f"cannot use message {index}", "it must have a role and a content, and no more", fix
            )
        turns.append((message["role"], message["content"]))
    return None, turns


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
    """The text after any thinking."""

    def __str__(self) -> str:
        return self.text


def _reply(it: _native.Reply, device: Device) -> Reply:
    times = it.prefill_seconds, it.decode_seconds
    parts = it.reasoning, it.answer
    return Reply(it.text, it.tokens, it.prompt_tokens, it.finish_reason, it.seed, *times, device, *parts)


class Stream(Iterator[str]):
    """The text of a reply, in pieces of whole characters. Closing or dropping it stops the work."""

    def __init__(self, native: _native.Stream, device: Device) -> None:
        self._native, self.device = native, device
        self._reply: Reply | None = None

    def __next__(self) -> str:
        if (piece := self._native.next()) is None:
            raise StopIteration
        return piece

    def result(self) -> Reply:
        """Waits for the end, and gives the whole reply."""
        self._reply = self._reply or _reply(self._native.finish(), self.device)
        return self._reply

    def close(self) -> None:
        self._native.close()

    def __enter__(self) -> Stream:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class Ranked(NamedTuple):
    """How well one text answers a query."""

    index: int  # type: ignore[assignment]
    score: float
    logit: float


def _encoding(prompt_name: str | None, prompt: str | None, truncate: bool) -> dict[str, Any]:
    if prompt_name is not None and prompt is not None:
        raise UsageError("cannot use both prompt_name and prompt", "a text has one prompt", "Leave one out.")
    return {
        "prompt_name": prompt_name,
        "prompt": prompt,
        "truncate": truncate,
        "dimensions": None,
        "normalize": False,
    }


def _warn_of(cut: int) -> None:
    if cut:
        logging.getLogger("surefoot").warning("%d of the texts were cut to the model's length.", cut)


class Model:
    """A model on one device. Threads may share it, and their work is then computed together."""

    def __init__(self, native: _native.Generator | _native.Embedder | _native.Reranker) -> None:
        """Models come from `surefoot.load`."""
        self._native = native
        self.device: Device = opened(native.device())
        self.task: str = _TASKS[type(native)]

    def _as(self, kind: type[_Kind]) -> _Kind:
        if not isinstance(self._native, kind):
            what, fix = f"cannot {_TASKS[kind]} with this model", f"Call {self.task}, or load another."
            raise UsageError(what, f"it was loaded to {self.task}", fix)
        return self._native

    @overload
    def generate(  # type: ignore[overload-overlap]
        self, prompt: str, *, system: str | None = None, raw: bool = False, **settings: Unpack[Settings]
    ) -> Reply: ...

    @overload
    def generate(
        self,
        prompt: Iterable[str],
        *,
        system: str | None = None,
        raw: bool = False,
        **settings: Unpack[Settings],
    ) -> list[Reply]: ...

    def generate(
        self,
        prompt: Iterable[str],
        *,
        system: str | None = None,
        raw: bool = False,
        **settings: Unpack[Settings],
    ) -> Reply | list[Reply]:
        """The reply to a prompt, or to each of many at once. With `raw` a text is continued as it is."""
        prompts = [
            _prompt(text, system, raw) for text in ([prompt] if isinstance(prompt, str) else _texts(prompt))
        ]
        replies = [
            _reply(it, self.device)
            for it in self._as(_native.Generator).generate(prompts, _complete(settings))
        ]
        return replies[0] if isinstance(prompt, str) else replies

    def chat(self, messages: Messages, **settings: Unpack[Settings]) -> Reply:
        """The assistant's next turn. Send the whole conversation: earlier turns come from the cache."""
        return self.stream(messages, **settings).result()

    def stream(
        self,
        prompt: str | Messages,
        *,
        system: str | None = None,
        raw: bool = False,
        **settings: Unpack[Settings],
    ) -> Stream:
        """As `generate` or `chat`, but gives the text as it comes."""
        return Stream(
            self._as(_native.Generator).stream(_prompt(prompt, system, raw), _complete(settings)), self.device
        )

    def tokenize(self, text: str) -> list[int]:
        return self._as(_native.Generator).tokenize(text)

    def detokenize(self, tokens: Sequence[int]) -> str:
        return self._as(_native.Generator).detokenize(list(tokens))

    def forward(self, sequences: Sequence[Sequence[int]]) -> Tensor:
        """Logits of `[sequences, longest, vocabulary]` on the model's device, zero after a sequence's end."""
        return Tensor(self._as(_native.Generator).forward([list(tokens) for tokens in sequences]))

    def embed(
        self,
        texts: str | Iterable[str],
        *,
        prompt_name: str | None = None,
        prompt: str | None = None,
        dimensions: int | None = None,
        normalize: bool = False,
        truncate: bool = True,
    ) -> NDArray[np.float32]:
        """A vector for a text, or a row for each of many. A long text is cut with a warning, or refused."""
        import numpy as np

        settings = _encoding(prompt_name, prompt, truncate) | {
            "dimensions": dimensions,
            "normalize": normalize,
        }
        listed = [texts] if isinstance(texts, str) else _texts(texts)
        values, width, cut = self._as(_native.Embedder).embed(listed, _checked(settings))
        _warn_of(cut)
        return np.frombuffer(values, np.float32).reshape((width,) if isinstance(texts, str) else (-1, width))

    def rerank(
        self,
        query: str,
        texts: Iterable[str],
        *,
        top: int | None = None,
        prompt_name: str | None = None,
        prompt: str | None = None,
        truncate: bool = True,
    ) -> list[Ranked]:
        """Each text's index and score, best first."""
        _checked({"top": top})
        listed = [texts] if isinstance(texts, str) else _texts(texts)
        results, cut = self._as(_native.Reranker).rerank(
            query, listed, _encoding(prompt_name, prompt, truncate)
        )
        _warn_of(cut)
        return [Ranked(*result) for result in results[:top]]

    def __repr__(self) -> str:
        return f"Model(task={self.task}, device={self.device})"


def load(
    model: str | os.PathLike[str],
    device: str | int | Device | DeviceInfo | None = None,
    *,
    task: Literal["generate", "embed", "rerank"] | None = None,
    threads: int | None = None,
    quant: str | None = None,
    context: int | None = None,
    batch: int | None = None,
    chat_template: str | os.PathLike[str] | None = None,
    lora: str | os.PathLike[str] | None = None,
    max_length: int | None = None,
    batch_tokens: int | None = None,
) -> Model:
    """Loads a Hugging Face id, a folder, a GGUF file or `ollama:NAME:TAG`, for the task that its files say.

    `device` is `auto`, `gpu`, `cpu`, an id or a chain. The keywords are the command line's flags.
    """
    settings = {
        "device": request_for(device),
        "task": task,
        "threads": threads,
        "quant": quant,
        "context": context,
        "batch": batch,
        "chat_template": chat_template,
        "lora": lora,
        "max_length": max_length,
        "batch_tokens": batch_tokens,
    }
    return Model(_native.load(os.fspath(model), _checked(settings)))

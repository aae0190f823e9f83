"""Models that generate, embed or rank."""

from __future__ import annotations

import atexit
import hashlib
import json
import logging
import os
import weakref
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypedDict, TypeVar, overload

from . import _native
from ._images import Images, parts_for, set_apart
from ._info import Device, DeviceInfo, opened, request_for
from ._placement import ExpertCacheCounts, Share, limits
from ._reply import Logprob, Reply, Stream, logprob_of, reply_of
from ._tensor import Tensor
from .errors import InputError, UsageError

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray
    from typing_extensions import Unpack

Messages = Sequence[Mapping[str, Any]]
_Kind = TypeVar("_Kind")
_TASKS = {_native.Generator: "generate", _native.Embedder: "embed", _native.Reranker: "rerank"}


class Settings(TypedDict, total=False):
    """The keywords of `generate`, `chat` and `stream`. None is the default."""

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
    think: bool | Literal["low", "medium", "high"] | None
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None
    continue_reply: bool | None
    template_arguments: Mapping[str, Any] | None
    json_schema: str | Mapping[str, Any] | None
    answer_schema: str | Mapping[str, Any] | None
    tools: Sequence[Mapping[str, Any]] | None
    tool_choice: Literal["auto", "none", "required"] | Mapping[str, Any] | None
    allowed_tools: Sequence[str] | None
    parallel_tool_calls: bool | None
    logprobs: int | None
    logit_bias: Mapping[int, float] | None
    ignore_eos: bool | None
    adapter: int | None
    cache_salt: str | None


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


def _json(value: object) -> str:
    def plain(other: object) -> dict[Any, Any]:
        if isinstance(other, Mapping):
            return dict(other)
        raise TypeError(f"a value of type {type(other).__name__} cannot be written as JSON")

    return json.dumps(value, ensure_ascii=False, default=plain)


def _one_of(**settings: object) -> None:
    if None not in settings.values():
        raise UsageError(
            f"cannot use both {' and '.join(settings)}", "each replaces the other", "Leave one out."
        )


def _tool_choice(choice: str | Mapping[str, Any]) -> tuple[str, bool]:
    """A mode, or else the name in `{"name": …}` or in OpenAI's form of that."""
    if isinstance(choice, str):
        return choice, False
    if not isinstance(name := choice.get("function", choice).get("name"), str):
        raise UsageError("cannot use that tool_choice", "it names no tool", 'Give {"name": NAME}.')
    return name, True


def _thinking(settings: Settings) -> dict[str, Any]:
    """A level turns thinking on, and is the effort."""
    if not isinstance(level := settings.get("think"), str):
        return {}
    if level not in ("low", "medium", "high"):
        fix = 'Give True, False, "low", "medium" or "high".'
        raise UsageError(f"cannot use think={level!r}", "there is no such level", fix)
    _one_of(**{f"think={level!r}": level, "reasoning_effort": settings.get("reasoning_effort")})
    return {"think": True, "reasoning_effort": level}


def _complete(settings: Settings) -> dict[str, Any]:
    stop, choice, salt = settings.get("stop"), settings.get("tool_choice"), settings.get("cache_salt")
    schemas = {name: settings.get(name) for name in ("json_schema", "answer_schema")}
    _one_of(**schemas)
    plain = {
        "stop": [stop] if isinstance(stop, str) else list(stop or []),
        "tools": [_json(tool) for tool in settings.get("tools") or []],
        "tool_choice": None if choice is None else _tool_choice(choice),
        "template_arguments": {
            key: _json(it) for key, it in (settings.get("template_arguments") or {}).items()
        },
        "logit_bias": dict(settings.get("logit_bias") or {}),
        "cache_salt": None if salt is None else hashlib.sha256(str.encode(salt)).digest(),
        **{name: _json(it) if isinstance(it, Mapping) else it for name, it in schemas.items()},
    }
    return _checked(_filled(settings, Settings) | plain | _thinking(settings))


def _texts(texts: Iterable[str]) -> list[str]:
    listed = list(texts)
    for index, text in enumerate(listed):
        if not isinstance(text, str):
            why = f"it is {type(text).__name__}, not str"
            raise InputError(
                f"cannot use text {index}", why, "Drop or fill in what is missing, or convert it."
            )
    return listed


def _turn(turn: Mapping[str, Any], shown: Messages) -> tuple[str, list[_native.Image]]:
    """A message as JSON, with the parts `shown` before its own, and its images."""
    fields = {key: value for key, value in turn.items() if value is not None}
    if shown:
        own = fields.get("content", [])
        fields["content"] = [*shown, *([{"type": "text", "text": own}] if isinstance(own, str) else own)]
    content, images = set_apart(fields.get("content"))
    return _json(fields | {"content": content} if images else fields), images


def _prompt(
    prompt: str | Messages, system: str | None, raw: bool, shown: Messages
) -> tuple[str | None, list[tuple[str, list[_native.Image]]]]:
    if raw:
        if system is not None or shown or not isinstance(prompt, str):
            why = f"{'images' if shown else 'messages'} need the chat template"
            raise UsageError("cannot use raw", why, "Give one text alone.")
        return prompt, []
    given = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else list(prompt)
    if shown and not given:
        raise UsageError("cannot use images", "there is no message to show them with", "Give a message.")
    turns = [] if system is None else [_turn({"role": "system", "content": system}, [])]
    for index, turn in enumerate(given):
        try:
            turns.append(_turn(turn, shown if index == len(given) - 1 else []))
        except (AttributeError, TypeError) as error:
            fix = "Give a dict with a role and a content."
            raise InputError(f"cannot use message {index}", str(error), fix) from None
    return None, turns


class ChatAbilities(NamedTuple):
    """What a model can do in a conversation, as its chat template and its tokenizer show."""

    thinks: bool
    can_skip_thinking: bool
    """`reasoning_effort="none"` is accepted."""
    has_tools: bool
    """Its template has tools. Any other model is told of them in its system message."""


class Ranked(NamedTuple):
    """How well one text answers a query."""

    index: int  # type: ignore[assignment]
    score: float
    logit: float


def _encoding(
    prompt_name: str | None, prompt: str | None, truncate: bool, **others: object
) -> dict[str, Any]:
    if prompt_name is not None and prompt is not None:
        raise UsageError("cannot use both prompt_name and prompt", "a text has one prompt", "Leave one out.")
    unused = {"input_type": None, "max_tokens_per_doc": None, "dimensions": None, "normalize": False}
    return {"prompt_name": prompt_name, "prompt": prompt, "truncate": truncate, **unused, **others}


def _warn_of(cut: int) -> None:
    if cut:
        logging.getLogger("surefoot").warning("%d of the texts were cut to the model's length.", cut)


class Model:
    """A model on one device or several. Threads may share it, and their work is then computed together."""

    def __init__(self, native: _native.Generator | _native.Embedder | _native.Reranker) -> None:
        """Models come from `surefoot.load`."""
        self._native = native
        self.device: Device = opened(native.device())
        self.placement: tuple[Share, ...] = tuple(Share(*it) for it in native.placement())
        """What each device holds. The first is `device`, which has the head of a model that is split."""
        self.task: str = _TASKS[type(native)]
        self.sees_images: bool = isinstance(native, _native.Generator) and native.sees_images()

    def _as(self, kind: type[_Kind]) -> _Kind:
        if not isinstance(self._native, kind):
            what, fix = f"cannot {_TASKS[kind]} with this model", f"Call {self.task}, or load another."
            raise UsageError(what, f"it was loaded to {self.task}", fix)
        return self._native

    @overload
    def generate(  # type: ignore[overload-overlap]
        self,
        prompt: str,
        *,
        system: str | None = None,
        raw: bool = False,
        images: Images = None,
        **settings: Unpack[Settings],
    ) -> Reply: ...

    @overload
    def generate(
        self,
        prompt: Iterable[str],
        *,
        system: str | None = None,
        raw: bool = False,
        images: Images = None,
        **settings: Unpack[Settings],
    ) -> list[Reply]: ...

    def generate(
        self,
        prompt: Iterable[str],
        *,
        system: str | None = None,
        raw: bool = False,
        images: Images = None,
        **settings: Unpack[Settings],
    ) -> Reply | list[Reply]:
        """The reply to a prompt, or to each of many at once. With `raw` a text is continued as it is.

        Any `images` come before the text of each prompt.
        """
        shown = parts_for(images)
        prompts = [
            _prompt(text, system, raw, shown)
            for text in ([prompt] if isinstance(prompt, str) else _texts(prompt))
        ]
        replies = [
            reply_of(it, self.device)
            for it in self._as(_native.Generator).generate(prompts, _complete(settings))
        ]
        return replies[0] if isinstance(prompt, str) else replies

    def chat(self, messages: Messages, *, images: Images = None, **settings: Unpack[Settings]) -> Reply:
        """The assistant's next turn. Send the whole conversation: earlier turns come from the cache.

        Any `images` come before the text of the last message.
        """
        return self.stream(messages, images=images, **settings).result()

    def stream(
        self,
        prompt: str | Messages,
        *,
        system: str | None = None,
        raw: bool = False,
        images: Images = None,
        **settings: Unpack[Settings],
    ) -> Stream:
        """As `generate` or `chat`, but gives the text as it comes."""
        given = _prompt(prompt, system, raw, parts_for(images))
        return Stream(self._as(_native.Generator).stream(given, _complete(settings)), self.device)

    def logprobs(self, tokens: Sequence[int], *, top: int = 0, adapter: int | None = None) -> list[Logprob]:
        """How likely each token is after those before it, with the `top` likeliest. The first has NaN."""
        _checked({"top": top, "adapter": adapter})
        return [logprob_of(*it) for it in self._as(_native.Generator).logprobs(list(tokens), top, adapter)]

    def chat_abilities(self, *, adapter: int | None = None) -> ChatAbilities:
        _checked({"adapter": adapter})
        return ChatAbilities(*self._as(_native.Generator).chat_abilities(adapter))

    def expert_cache(self) -> ExpertCacheCounts | None:
        """The counts since loading. None unless experts lie in the host's memory, with a cache on a card."""
        counts = self._as(_native.Generator).expert_cache()
        return None if counts is None else ExpertCacheCounts(*counts)

    def flush_prompt_cache(self) -> None:
        """Waits until the prefixes of all replies that have ended are in the folder `prompt_cache`."""
        self._as(_native.Generator).flush_prompt_cache()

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
        input_type: str | None = None,
        dimensions: int | None = None,
        normalize: bool = False,
        truncate: bool = True,
    ) -> NDArray[np.float32]:
        """A vector for a text, or a row for each of many. A long text is cut with a warning, or refused."""
        import numpy as np

        settings = _encoding(
            prompt_name, prompt, truncate, input_type=input_type, dimensions=dimensions, normalize=normalize
        )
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
        max_tokens_per_doc: int | None = None,
        truncate: bool = True,
    ) -> list[Ranked]:
        """Each text's index and score, best first."""
        _checked({"top": top, "max_tokens_per_doc": max_tokens_per_doc})
        listed = [texts] if isinstance(texts, str) else _texts(texts)
        results, cut = self._as(_native.Reranker).rerank(
            query, listed, _encoding(prompt_name, prompt, truncate, max_tokens_per_doc=max_tokens_per_doc)
        )
        _warn_of(cut)
        return [Ranked(*result) for result in results[:top]]

    def __repr__(self) -> str:
        return f"Model(task={self.task}, device={'+'.join(share.id for share in self.placement)})"


def _flush(model: weakref.ref[Model], process: int) -> None:
    """Python need not free a model when it exits. A forked child lacks the thread that writes."""
    if (alive := model()) and process == os.getpid():
        alive.flush_prompt_cache()


def load(
    model: str | os.PathLike[str],
    device: str | int | Device | DeviceInfo | None = None,
    *,
    task: Literal["generate", "embed", "rerank"] | None = None,
    memory_limit: Mapping[str, int | str] | None = None,
    threads: int | None = None,
    quant: str | None = None,
    context: int | None = None,
    batch: int | None = None,
    chat_template: str | os.PathLike[str] | None = None,
    lora: str | os.PathLike[str] | None = None,
    adapters: Sequence[str | os.PathLike[str]] | None = None,
    cache: int | None = None,
    kv_cache: Literal["f16", "q8_0"] | None = None,
    speculate: Literal["auto", "off", "lookup", "mtp"] | None = None,
    draft: str | os.PathLike[str] | None = None,
    images: bool | None = None,
    mmproj: str | os.PathLike[str] | None = None,
    image_tokens: int | None = None,
    host_cache: int | None = None,
    prompt_cache: str | os.PathLike[str] | None = None,
    prompt_cache_size: int | None = None,
    max_length: int | None = None,
    batch_tokens: int | None = None,
) -> Model:
    """Loads a Hugging Face id, a folder, a GGUF file or `ollama:NAME:TAG`, for the task that its files say.

    `device` is `auto`, `gpu`, `cpu`, an id, a split such as `cuda:0+cpu`, or a chain. The keywords are the
    command line's flags, but for `adapters`: folders, of which each reply may name one by its index. Sizes
    are in bytes. Those of `memory_limit` may also be text, as in `{"cuda:0": "12GB"}`.
    """
    _one_of(lora=lora, adapters=adapters)
    if images is False:
        _one_of(**{"images=False": images, "mmproj": mmproj})
        _one_of(**{"images=False": images, "image_tokens": image_tokens})
    settings = {
        "device": request_for(device),
        "task": task,
        "memory_limit": limits(memory_limit),
        "threads": threads,
        "quant": quant,
        "context": context,
        "batch": batch,
        "chat_template": chat_template,
        "lora": lora,
        "adapters": adapters,
        "cache": cache,
        "kv_cache": kv_cache,
        "speculate": speculate,
        "draft": draft,
        "images": images,
        "mmproj": mmproj,
        "image_tokens": image_tokens,
        "host_cache": host_cache,
        "prompt_cache": prompt_cache,
        "prompt_cache_size": prompt_cache_size,
        "max_length": max_length,
        "batch_tokens": batch_tokens,
    }
    loaded = Model(_native.load(os.fspath(model), _checked(settings)))
    if prompt_cache is not None:
        atexit.register(_flush, weakref.ref(loaded), os.getpid())
    return loaded

"""The two judges of logits: llama.cpp, through llama-cpp-python, and the KL divergence."""

import ctypes
import functools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.floating[Any]]


def bound(formats: set[str], has_experts: bool = False) -> float:
    """On the mean KL divergence from transformers in float32, by the coarsest format among the weights.

    Experts allow more, since rounding may settle a router's near tie either way.
    """
    if formats - {"f32", "f16", "bf16"}:
        return 7e-3
    if formats - {"f32"}:
        return 2e-3 if has_experts else 1e-3
    return 1e-3 if has_experts else 1e-4


def gguf_formats(path: Path) -> set[str]:
    import gguf

    return {tensor.tensor_type.name.lower() for tensor in gguf.GGUFReader(path).tensors}


def gguf_bound(path: Path) -> float:
    import gguf

    has_experts = any("_exps" in tensor.name for tensor in gguf.GGUFReader(path).tensors)
    return bound(gguf_formats(path), has_experts)


def log_softmax(logits: Floats) -> Floats:
    shifted: Floats = logits - logits.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))  # type: ignore[no-any-return]


def mean_kl(expected: Floats, actual: Floats) -> float:
    p, q = (log_softmax(logits.astype(np.float64)) for logits in (expected, actual))
    return float((np.exp(p) * (p - q)).sum(-1).mean())


@functools.cache
def silent_llama_cpp() -> Any:
    import llama_cpp

    # The library keeps only a pointer to the callback.
    llama_cpp.discard = llama_cpp.llama_log_callback(lambda level, text, user: None)
    llama_cpp.llama_log_set(llama_cpp.discard, ctypes.c_void_p())
    llama_cpp.llama_backend_init()
    return llama_cpp


def llama_cpp_logits(path: Path, prompts: Sequence[Sequence[int]]) -> Iterator[Floats]:
    """The logits at every position of each prompt, computed on one thread."""
    api = silent_llama_cpp()
    model = api.llama_model_load_from_file(bytes(path), api.llama_model_default_params())
    if not model:
        raise SystemExit(f"llama.cpp cannot load {path}")
    vocabulary = api.llama_vocab_n_tokens(api.llama_model_get_vocab(model))
    for tokens in prompts:
        params = api.llama_context_default_params()
        params.n_ctx, params.n_threads, params.n_threads_batch = len(tokens), 1, 1
        context = api.llama_init_from_model(model, params)
        ids = (api.llama_token * len(tokens))(*tokens)
        batch = api.llama_batch_get_one(ids, len(tokens))
        batch.logits = (ctypes.c_int8 * len(tokens))(*[1] * len(tokens))
        if not context or api.llama_decode(context, batch):
            raise SystemExit(f"llama.cpp cannot run {path}")
        yield np.ctypeslib.as_array(api.llama_get_logits(context), (len(tokens), vocabulary)).copy()
        api.llama_free(context)
    api.llama_model_free(model)

#!/usr/bin/env python3
"""Make a GGUF file that has a published model's dimensions and noise for weights.

An engine's speed follows dimensions and formats, so such a file times like the model itself and needs
no download. It has no tokenizer. Needs gguf and numpy.

    models.py Llama-1B Q4_K_M llama-1b.gguf
"""

import argparse
import functools
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Format
from numpy.typing import NDArray


@dataclass(frozen=True)
class Dimensions:
    """The figures of a model's config.json."""

    vocabulary: int
    width: int
    inner: int
    layers: int
    heads: tuple[int, int]
    head_width: int
    architecture: str = "llama"
    own_output: bool = False


MODELS = {
    "SmolLM2-135M": Dimensions(49_152, 576, 1536, layers=30, heads=(9, 3), head_width=64),
    "Qwen3-0.6B": Dimensions(151_936, 1024, 3072, 28, (16, 8), 128, architecture="qwen3"),
    "Llama-1B": Dimensions(128_256, 2048, 8192, layers=16, heads=(32, 8), head_width=64),
    "Llama-8B": Dimensions(128_256, 4096, 14_336, 32, (32, 8), 128, own_output=True),
}
# The format of most matrices, and of those that llama-quantize keeps finer.
RECIPES = {
    "F16": (Format.F16, Format.F16),
    "BF16": (Format.BF16, Format.BF16),
    "Q8_0": (Format.Q8_0, Format.Q8_0),
    "Q4_K_M": (Format.Q4_K, Format.Q6_K),
}
SPREAD = 0.02


@functools.cache
def palette(kind: Format) -> NDArray[np.uint8]:
    """Many encoded runs of values, each centred and with about SPREAD, to build rows from."""
    rng = np.random.default_rng(int(kind))
    if kind not in (Format.Q4_K, Format.Q6_K):
        return np.asarray(gguf.quantize(rng.normal(0, SPREAD, (4096, 32)).astype(np.float32), kind)).view(
            np.uint8
        )
    # The gguf package cannot encode these, so random blocks are decoded and the plausible ones kept.
    kept = []
    for blocks in rng.integers(0, 256, (40, 10_000, gguf.GGML_QUANT_SIZES[kind][1]), dtype=np.uint8):
        with np.errstate(all="ignore"):
            values = gguf.dequantize(blocks, kind)
            spread, mean = values.std(axis=1), values.mean(axis=1)
        kept.append(blocks[(spread > SPREAD / 2) & (spread < 2 * SPREAD) & (abs(mean) < spread / 4)])
    return np.concatenate(kept)


def tensors(model: Dimensions, recipe: str) -> Iterator[tuple[str, tuple[int, ...], Format]]:
    """The name, shape and format of each tensor."""
    usual, fine = RECIPES[recipe]
    queries, keys = (heads * model.head_width for heads in model.heads)
    yield "token_embd", (model.vocabulary, model.width), usual if model.own_output else fine
    for layer in range(model.layers):
        # The first and last eighth of the layers are finer, and every third between them.
        inner_layers = range(model.layers // 8, model.layers * 7 // 8)
        varying = usual if layer in inner_layers and layer not in inner_layers[2::3] else fine
        parts: dict[str, tuple[tuple[int, ...], Format]] = {
            "attn_norm": ((model.width,), Format.F32),
            "attn_q": ((queries, model.width), usual),
            "attn_k": ((keys, model.width), usual),
            "attn_v": ((keys, model.width), varying),
            "attn_output": ((model.width, queries), usual),
            "ffn_norm": ((model.width,), Format.F32),
            "ffn_gate": ((model.inner, model.width), usual),
            "ffn_up": ((model.inner, model.width), usual),
            "ffn_down": ((model.width, model.inner), varying),
        }
        if model.architecture == "qwen3":
            parts |= dict.fromkeys(["attn_q_norm", "attn_k_norm"], ((model.head_width,), Format.F32))
        yield from ((f"blk.{layer}.{part}", *facts) for part, facts in parts.items())
    yield "output_norm", (model.width,), Format.F32
    if model.own_output:
        yield "output", (model.vocabulary, model.width), fine


def make(name: str, recipe: str, path: Path) -> None:
    """Writes the file one tensor at a time, and gives it its name only when it is whole."""
    model, partial = MODELS[name], path.with_suffix(".partial")
    if model.width % gguf.GGML_QUANT_SIZES[RECIPES[recipe][0]][0]:
        raise SystemExit(f"The rows of {name} are not whole blocks of {recipe}.")
    writer = gguf.GGUFWriter(partial, model.architecture)
    counts = {
        "vocab_size": model.vocabulary,
        "context_length": 32_768,
        "embedding_length": model.width,
        "feed_forward_length": model.inner,
        "block_count": model.layers,
        "attention.head_count": model.heads[0],
        "attention.head_count_kv": model.heads[1],
        "attention.key_length": model.head_width,
        "attention.value_length": model.head_width,
        "rope.dimension_count": model.head_width,
    }
    for key, count in counts.items():
        writer.add_uint32(f"{model.architecture}.{key}", count)
    writer.add_float32(f"{model.architecture}.attention.layer_norm_rms_epsilon", 1e-5)
    writer.add_float32(f"{model.architecture}.rope.freq_base", 5e5)
    writer.add_string("tokenizer.ggml.model", "none")
    listed = [
        (part, gguf.quant_shape_to_byte_shape(shape, kind), kind)
        for part, shape, kind in tensors(model, recipe)
    ]
    for part, shape, kind in listed:
        writer.add_tensor_info(f"{part}.weight", shape, np.dtype(np.uint8), int(np.prod(shape)), kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    rng = np.random.default_rng(0)
    for _, shape, kind in listed:
        if kind == Format.F32:
            writer.write_tensor_data(rng.normal(1, 0.1, shape[0] // 4).astype(np.float32))
        else:
            runs = palette(kind)
            writer.write_tensor_data(runs[rng.integers(0, len(runs), np.prod(shape) // runs.shape[1])])
    writer.close()
    partial.replace(path)


def stored(name: str, recipe: str, folder: Path) -> Path:
    """The model's file in `folder`, which is made on first use."""
    path = folder / f"{name}-{recipe}.gguf"
    if not path.exists():
        folder.mkdir(parents=True, exist_ok=True)
        make(name, recipe, path)
    return path


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("format", choices=RECIPES)
    parser.add_argument("output", type=Path)
    args = parser.parse_args()
    make(args.model, args.format, args.output)

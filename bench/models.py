#!/usr/bin/env python3
"""Make a GGUF file that has a published model's dimensions and noise for weights.

An engine's speed follows dimensions and formats, so such a file times like the model itself and needs
no download. In a model with experts the token decides the routing, so varied tokens reach every expert
about equally often; real routing is more skewed. Needs gguf and numpy.

    models.py Llama-1B Q4_K_M llama-1b.gguf
    models.py Qwen3.5-35B-A3B Q4_K_M small.gguf --layers 8
    models.py gpt-oss-20b MXFP4 gpt-oss.gguf
"""

import argparse
import functools
import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Format
from numpy.typing import NDArray
from shapes import MODELS, RECIPES, Dimensions, Tensor, keys, tensors

# A matrix is copied together from runs of so many values, which start anywhere in twice as many.
RUN_VALUES = 1 << 23
WRITERS = 8
# llama.cpp reads these lists of Qwen4's hash in no narrower type.
WIDE_KEYS = ("ple.layer_multipliers", "ple.head_offsets", "ple.head_vocab_sizes")


def add_keys(writer: gguf.GGUFWriter, model: Dimensions) -> None:
    kinds = gguf.GGUFValueType
    for key, value in keys(model).items():
        kind = kinds.UINT32 if isinstance(value, int) else kinds.get_type(value)
        item = kinds.UINT64 if key in WIDE_KEYS else None
        writer.add_key_value(f"{model.architecture}.{key}", value, kind, item)


def add_tokenizer(writer: gguf.GGUFWriter, source: Path, size: int) -> None:
    """SmolLM2's tokenizer and any template beside it, with made-up tokens up to the model's `size`."""
    spec = json.loads(source.read_text(encoding="utf-8"))
    texts = {token: text for text, token in spec["model"]["vocab"].items()}
    kinds = {token["id"]: gguf.TokenType.CONTROL for token in spec["added_tokens"]}
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list([texts.get(token, f"[{token}]") for token in range(size)])
    writer.add_token_types([kinds.get(token, gguf.TokenType.NORMAL) for token in range(size)])
    gguf.SpecialVocab(source.parent, load_merges=True).add_to_gguf(writer)


@functools.cache
def noise(kind: Format, spread: float) -> NDArray[np.uint8]:
    """Blocks, one to a row, of centred values that have about this spread."""
    rng, (length, size) = np.random.default_rng(int(kind)), gguf.GGML_QUANT_SIZES[kind]
    if kind.name in ("F16", "BF16", "Q8_0", "Q5_0", "MXFP4"):
        values = rng.standard_normal((2 * RUN_VALUES // 256, 256), np.float32) * spread
        return np.asarray(gguf.quantize(values, kind)).view(np.uint8).reshape(-1, size)
    # The gguf package cannot encode the others, so the bits are random but for each block's scales.
    blocks = rng.integers(0, 256, (2 * RUN_VALUES // length, size), dtype=np.uint8)
    halves = blocks.view(np.float16)
    if kind == Format.Q4_K:
        halves[:, :2] = spread / 168, 7.5 * spread / 168
        # Each group's minimum is made its scale, which centres it. Groups with means of their own would
        # amplify what all tokens have in common, and so send them to the same experts.
        blocks[:, 8:12], blocks[:, 12:16] = blocks[:, 4:8], (blocks[:, 12:16] & 15) * 17
    elif kind == Format.Q6_K:
        halves[:, -1] = spread / 1370
    elif kind.name == "NVFP4":
        # Its four scales have four bits of exponent and three of fraction.
        blocks[:, :4] = np.clip(round(8 * (7 + np.log2(spread / 2.9))), 1, 126)
    else:
        set_units(blocks, kind, np.ones(len(blocks)))
        unit = spread / gguf.dequantize(blocks[:1024], kind).std()
        set_units(blocks, kind, unit * rng.choice([-1, 1], len(blocks)))
    return blocks


def set_units(blocks: NDArray[np.uint8], kind: Format, units: NDArray[np.float64]) -> None:
    """A block starts with its F16 unit, but IQ1_M has that in the top bits of its last four words."""
    words, bits = blocks.view(np.uint16), units.astype(np.float16).view(np.uint16)
    if kind == Format.IQ1_M:
        words[:, -4:] = words[:, -4:] & 0xFFF | (bits[:, None] >> np.arange(0, 16, 4) & 15) << 12
    else:
        words[:, 0] = bits


def fill(path: Path, offset: int, tensor: Tensor) -> None:
    rng = np.random.default_rng(offset)
    with path.open("r+b") as file:
        file.seek(offset)
        if tensor.kind == Format.F32:
            file.write(rng.uniform(*tensor.between, tensor.shape).astype(np.float32).data)
            return
        blocks = noise(tensor.kind, tensor.spread)
        count, run = tensor.size // blocks.shape[1], len(blocks) // 2
        for done in range(0, count, run):
            file.write(blocks[rng.integers(run) :][: min(run, count - done)].data)


def make(model: Dimensions, recipe: str, path: Path, tokenizer: Path | None = None) -> None:
    """Writes several tensors at a time, and gives the file its name only when it is whole."""
    partial, listed = path.with_suffix(".partial"), dict(tensors(model, recipe))
    writer = gguf.GGUFWriter(partial, model.architecture)
    add_keys(writer, model)
    if tokenizer:
        add_tokenizer(writer, tokenizer, model.vocabulary)
    else:
        writer.add_tokenizer_model("none")
    for name, tensor in listed.items():
        shape = gguf.quant_shape_to_byte_shape(tensor.shape, tensor.kind)
        writer.add_tensor_info(name, shape, np.dtype(np.uint8), tensor.size, tensor.kind)
        if tensor.kind != Format.F32:
            noise(tensor.kind, tensor.spread)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    sizes = [partial.stat().st_size, *(tensor.size for tensor in listed.values())]
    *offsets, end = np.cumsum([writer.ggml_pad(size, writer.data_alignment) for size in sizes]).tolist()
    with partial.open("r+b") as file:
        file.truncate(end)
    with ThreadPoolExecutor(WRITERS) as writers:
        list(writers.map(functools.partial(fill, partial), offsets, listed.values()))
    partial.replace(path)


def named(name: str) -> str:
    """The model's name as MODELS has it, if `name` is one in any case."""
    return next((known for known in MODELS if known.lower() == name.lower()), name)


def cut(name: str, layers: int | None) -> Dimensions:
    if layers is not None and layers < 1:
        raise SystemExit("--layers must be 1 or more.")
    return replace(MODELS[name], layers=layers or MODELS[name].layers)


def stored(name: str, recipe: str, folder: Path, layers: int | None = None) -> Path:
    """The model's file in `folder`, which is made on first use."""
    path = folder / f"{name}-{recipe}{f'-{layers}-layers' if layers else ''}.gguf"
    if not path.exists():
        folder.mkdir(parents=True, exist_ok=True)
        make(cut(name, layers), recipe, path)
    return path


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", type=named, choices=MODELS)
    parser.add_argument("format", type=str.upper, choices=RECIPES)
    parser.add_argument("output", type=Path)
    parser.add_argument("--layers", type=int, metavar="N", help="in place of the model's own number")
    parser.add_argument(
        "--tokenizer", type=Path, metavar="FILE", help="SmolLM2's tokenizer.json, for a file that can chat"
    )
    parser.add_argument("--head", action="store_true", help="with Qwen 3.5's prediction head")
    args = parser.parse_args()
    if args.head and not args.model.startswith("Qwen3.5"):
        parser.error("--head is for Qwen 3.5")
    dimensions = replace(cut(args.model, args.layers), has_prediction_head=args.head)
    make(dimensions, args.format, args.output, args.tokenizer)

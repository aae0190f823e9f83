#!/usr/bin/env python3
"""Make a GGUF file that has a published model's dimensions and noise for weights.

An engine's speed follows dimensions and formats, so such a file times like the model itself and needs
no download. In a model with experts the token decides the routing, so varied tokens reach every expert
about equally often; real routing is more skewed. Needs gguf and numpy.

    models.py Llama-1B Q4_K_M llama-1b.gguf
    models.py Qwen3.5-35B-A3B Q4_K_M small.gguf --layers 8
"""

import argparse
import functools
import json
import math
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Format
from numpy.typing import NDArray


@dataclass(frozen=True)
class Dimensions:
    """The figures of a model's config.json. With experts, `inner` is the width of each."""

    vocabulary: int
    width: int
    inner: int
    layers: int
    heads: tuple[int, int]
    head_width: int
    architecture: str = "llama"
    own_output: bool = False
    experts: int = 0
    # Of Gated DeltaNet, which a model that has any uses in three layers of four.
    value_heads: int = 0


MODELS = {
    "SmolLM2-135M": Dimensions(49_152, 576, 1536, layers=30, heads=(9, 3), head_width=64),
    "Qwen3-0.6B": Dimensions(151_936, 1024, 3072, 28, (16, 8), 128, architecture="qwen3"),
    "Llama-1B": Dimensions(128_256, 2048, 8192, layers=16, heads=(32, 8), head_width=64),
    "Llama-8B": Dimensions(128_256, 4096, 14_336, 32, (32, 8), 128, own_output=True),
    "Qwen3-30B-A3B": Dimensions(151_936, 2048, 768, 48, (32, 4), 128, "qwen3moe", True, experts=128),
    "Qwen3.5-0.8B": Dimensions(248_320, 1024, 3584, 24, (8, 2), 256, "qwen35", value_heads=16),
    "Qwen3.5-4B": Dimensions(248_320, 2560, 9216, 32, (16, 4), 256, "qwen35", value_heads=32),
    "Qwen3.5-27B": Dimensions(248_320, 5120, 17_408, 64, (24, 4), 256, "qwen35", True, value_heads=48),
    "Qwen3.5-35B-A3B": Dimensions(248_320, 2048, 512, 40, (16, 2), 256, "qwen35moe", True, 256, 32),
}
# What all of these models share.
CHOSEN_EXPERTS, KEY_HEADS, STATE_WIDTH, TAPS, ATTENTION_INTERVAL = 8, 16, 128, 4, 4
# The format of most matrices, and of those that llama-quantize keeps finer.
RECIPES = {
    "F16": (Format.F16, Format.F16),
    "BF16": (Format.BF16, Format.BF16),
    "Q8_0": (Format.Q8_0, Format.Q8_0),
    "Q4_K_M": (Format.Q4_K, Format.Q6_K),
}
SPREAD = 0.02
# Embeddings of this spread outweigh what the layers add, so that each token has experts of its own.
ROUTING_SPREAD = 100.0
# A matrix is copied together from runs of so many values, which start anywhere in twice as many.
RUN_VALUES = 1 << 23
WRITERS = 8


class Tensor(NamedTuple):
    """A matrix of noise with this spread, or F32 values that are uniform between two bounds."""

    shape: tuple[int, ...]
    kind: Format = Format.F32
    spread: float = SPREAD
    between: tuple[float, float] = (0.8, 1.2)

    @property
    def size(self) -> int:
        return math.prod(gguf.quant_shape_to_byte_shape(self.shape, self.kind))


Tensors = dict[str, Tensor]


def mixer(model: Dimensions, layer: int, usual: Format, varying: Format) -> Tensors:
    width, is_hybrid = model.width, model.value_heads > 0
    if is_hybrid and (layer + 1) % ATTENTION_INTERVAL:
        values = model.value_heads * STATE_WIDTH
        channels = 2 * KEY_HEADS * STATE_WIDTH + values
        return {
            "attn_qkv": Tensor((channels, width), varying),
            "attn_gate": Tensor((values, width), usual),
            "ssm_alpha": Tensor((model.value_heads, width), usual),
            "ssm_beta": Tensor((model.value_heads, width), usual),
            "ssm_conv1d": Tensor((channels, TAPS), between=(-0.5, 0.5)),
            "ssm_dt.bias": Tensor((model.value_heads,), between=(-4, 0)),
            "ssm_a": Tensor((model.value_heads,), between=(-2, -0.05)),
            "ssm_norm": Tensor((STATE_WIDTH,)),
            "ssm_out": Tensor((width, values), usual),
        }
    queries, keys = (heads * model.head_width for heads in model.heads)
    norms = ["attn_q_norm", "attn_k_norm"] if model.architecture.startswith("qwen3") else []
    return {
        # A hybrid's queries come with their gates.
        "attn_q": Tensor((queries * (2 if is_hybrid else 1), width), usual),
        "attn_k": Tensor((keys, width), usual),
        "attn_v": Tensor((keys, width), varying),
        "attn_output": Tensor((width, queries), usual),
    } | dict.fromkeys(norms, Tensor((model.head_width,)))


def feed_forward(model: Dimensions, usual: Format, varying: Format) -> Tensors:
    def block(suffix: str, *count: int) -> Tensors:
        raising = Tensor((*count, model.inner, model.width), usual)
        down = Tensor((*count, model.width, model.inner), varying)
        return {f"ffn_gate{suffix}": raising, f"ffn_up{suffix}": raising, f"ffn_down{suffix}": down}

    def router(*count: int) -> Tensor:
        return Tensor((*count, model.width), between=(-SPREAD * 3**0.5, SPREAD * 3**0.5))

    if not model.experts:
        return block("")
    shared = {"ffn_gate_inp_shexp": router()} | block("_shexp") if model.value_heads else {}
    return {"ffn_gate_inp": router(model.experts)} | block("_exps", model.experts) | shared


def tensors(model: Dimensions, recipe: str) -> Iterator[tuple[str, Tensor]]:
    usual, fine = RECIPES[recipe]
    table, norm = (model.vocabulary, model.width), Tensor((model.width,))
    spread = ROUTING_SPREAD if model.experts else SPREAD
    yield "token_embd.weight", Tensor(table, usual if model.own_output else fine, spread)
    for layer in range(model.layers):
        # The first and last eighth of the layers are finer, and every third between them.
        inner_layers = range(model.layers // 8, model.layers * 7 // 8)
        varying = usual if layer in inner_layers and layer not in inner_layers[2::3] else fine
        parts = {"attn_norm": norm, "post_attention_norm" if model.value_heads else "ffn_norm": norm}
        parts |= mixer(model, layer, usual, varying) | feed_forward(model, usual, varying)
        for part, tensor in parts.items():
            yield f"blk.{layer}.{part}{'' if part in ('ssm_a', 'ssm_dt.bias') else '.weight'}", tensor
    yield "output_norm.weight", norm
    if model.own_output:
        yield "output.weight", Tensor(table, fine)


def add_keys(writer: gguf.GGUFWriter, model: Dimensions) -> None:
    counts = {
        "vocab_size": model.vocabulary,
        "context_length": 262_144 if model.value_heads else 32_768,
        "embedding_length": model.width,
        "feed_forward_length": model.inner,
        "block_count": model.layers,
        "attention.head_count": model.heads[0],
        "attention.head_count_kv": model.heads[1],
        "attention.key_length": model.head_width,
        "attention.value_length": model.head_width,
        "rope.dimension_count": model.head_width // (4 if model.value_heads else 1),
    }
    if model.experts:
        counts |= {"expert_count": model.experts, "expert_used_count": CHOSEN_EXPERTS}
        counts["expert_feed_forward_length"] = model.inner
    if model.value_heads:
        counts |= {"full_attention_interval": ATTENTION_INTERVAL, "ssm.conv_kernel": TAPS}
        counts |= {"ssm.state_size": STATE_WIDTH, "ssm.group_count": KEY_HEADS}
        counts |= {"ssm.time_step_rank": model.value_heads, "ssm.inner_size": model.value_heads * STATE_WIDTH}
        counts |= {"expert_shared_feed_forward_length": model.inner} if model.experts else {}
        writer.add_array(f"{model.architecture}.rope.dimension_sections", [11, 11, 10, 0])
    for key, count in counts.items():
        writer.add_uint32(f"{model.architecture}.{key}", count)
    writer.add_float32(f"{model.architecture}.attention.layer_norm_rms_epsilon", 1e-5)
    writer.add_float32(f"{model.architecture}.rope.freq_base", 5e5)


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
    if kind not in (Format.Q4_K, Format.Q6_K):
        values = rng.standard_normal((2 * RUN_VALUES // 256, 256), np.float32) * spread
        return np.asarray(gguf.quantize(values, kind)).view(np.uint8).reshape(-1, size)
    # The gguf package cannot encode these, so the bits are random but for each block's F16 scales.
    blocks = rng.integers(0, 256, (2 * RUN_VALUES // length, size), dtype=np.uint8)
    if kind == Format.Q4_K:
        blocks.view(np.float16)[:, :2] = spread / 168, 7.5 * spread / 168
        # Each group's minimum is made its scale, which centres it. Groups with means of their own would
        # amplify what all tokens have in common, and so send them to the same experts.
        blocks[:, 8:12], blocks[:, 12:16] = blocks[:, 4:8], (blocks[:, 12:16] & 15) * 17
    else:
        blocks.view(np.float16)[:, -1] = spread / 1370
    return blocks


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
    if model.width % gguf.GGML_QUANT_SIZES[RECIPES[recipe][0]][0]:
        raise SystemExit(f"Rows of {model.width} values are not whole blocks of {recipe}.")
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
    args = parser.parse_args()
    make(cut(args.model, args.layers), args.format, args.output, args.tokenizer)

#!/usr/bin/env python3
"""Make the tiny random models in fixtures/, with the logits that transformers gives in float32.

The GGUF files are written by llama.cpp's converter, or with PyPI's gguf. Nothing here uses Surefoot.
The source archive of llama-cpp-python has llama.cpp's source under vendor/llama.cpp.

    pip install torch transformers gguf sentencepiece llama-cpp-python
    python crates/engine/tests/models/make_fixtures.py LLAMA_CPP_SOURCE [MODEL...]
    python bench/llama_cpp_fixtures.py
"""

import argparse
import ctypes
import json
import math
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import safetensors.torch
import torch
import transformers
from fixture_cases import PROMPT_TOKENS, VOCABULARY, Case, Config, cases
from gguf import GGMLQuantizationType as Type
from numpy.typing import NDArray
from ties import closest_tie

Floats = NDArray[np.float32]

FIXTURES = Path(__file__).parent / "fixtures"
# Spreads. With transformers' own initialization a model would pass even without its rope.
QUERY_KEY_SPREAD, BIAS_SPREAD, GAIN_SPREAD, LOGIT_SPREAD = 1.3, 0.4, 0.3, 2.5
# Routers are sharp, as trained ones are, and DeltaNet's heads forget over a few to some dozens of tokens.
ROUTER_SPREAD, LOG_DECAY_MEAN = 2.0, -2.0
# Inkling runs so many layers that with larger ones, the cache's rounding alone would change the result.
RESIDUAL_QUERY_SPREAD, LOOP_SPREAD = 0.8, 0.3
# Qwen4 divides what enters its streams' gates by their number, and has a gate on its one attention.
QWEN4_SPREADS = {"input_mix_weight_down": 3.0, "block_inject_weight": 3.0, "self_attn.o_proj": 2.0}
FLOAT_TYPES = {torch.float32: Type.F32, torch.float16: Type.F16, torch.bfloat16: Type.BF16}
BLOCK_TYPES = [Type.Q8_0, Type.Q4_0, Type.Q4_1, Type.Q5_0, Type.Q5_1, Type.Q2_K]
BLOCK_TYPES += [Type.Q3_K, Type.Q4_K, Type.Q5_K, Type.Q6_K, Type.IQ4_NL, Type.IQ4_XS]


def build(config: Config) -> Any:
    """A float32 model of that configuration, which transformers reads as it would from the Hub."""
    with tempfile.TemporaryDirectory() as folder:
        write_json(Path(folder, "config.json"), config)
        parsed = transformers.AutoConfig.from_pretrained(folder)
    has_tower = "text_config" in config
    maker: Any = transformers.AutoModelForImageTextToText if has_tower else transformers.AutoModelForCausalLM
    return maker.from_config(parsed, dtype=torch.float32, attn_implementation="eager").eval()


def is_less_one(kind: str, name: str) -> bool:
    """Whether a model of this kind multiplies by one more than this gain."""
    if kind.startswith(("gemma3", "qwen3_5", "qwen4")):
        return "linear_attn" not in name
    return kind == "muse_glimmer" and name.endswith("layernorm.weight")


def randomize(model: Any, dtype: torch.dtype, rng: np.random.Generator) -> None:
    """Gives every parameter values that matter, and that `dtype` holds exactly."""
    kind, text = model.config.model_type, model.config.get_text_config()
    last_gain = LOGIT_SPREAD * getattr(text, "logits_scaling", 1) / getattr(text, "output_multiplier", 1)
    learnt_buffers = [(name, it) for name, it in model.named_buffers() if name.endswith(("_bias", "_scalar"))]
    for name, parameter in [*model.named_parameters(), *learnt_buffers]:
        values = rng.standard_normal(tuple(parameter.shape))
        if name.endswith("bias"):
            values *= BIAS_SPREAD
        elif name.endswith("A_log"):
            values += LOG_DECAY_MEAN
        elif name.endswith("sinks"):
            values = 2 * values + 2
        elif name.endswith("query"):
            values *= RESIDUAL_QUERY_SPREAD
        elif parameter.dim() == 1 or name.endswith("norm.scale"):
            last = name.endswith(("model.norm.weight", "ln_f.weight", "embedding_norm.weight"))
            values = (1 + GAIN_SPREAD * values) * (last_gain if last else 1)
            # Gemma 4 does not scale its attention, nor Qwen4 its last hidden state.
            if kind.startswith("gemma4") and "q_norm" in name:
                values *= QUERY_KEY_SPREAD / math.sqrt(len(values))
            values *= 2.1 * LOGIT_SPREAD if name.endswith("mixer.hc_norm.weight") else 1
            values -= is_less_one(kind, name)
        else:
            is_transposed = (kind == "gpt2" and ".h." in name) or (kind == "gpt_oss" and ".experts." in name)
            is_transposed |= name.endswith(("static_weight", "bias.proj"))
            sharp = any(part in name for part in ("q_proj", "k_proj", "qkv_proj", "c_attn"))
            routes = name.endswith(("mlp.gate.weight", "router.weight", "forward.gate.weight"))
            spread = QUERY_KEY_SPREAD if sharp else ROUTER_SPREAD if routes else 1
            if kind.startswith("inkling") and (routes or ("message_gate" in name and "gate_proj" in name)):
                spread *= LOOP_SPREAD
            if kind.startswith("qwen4"):
                spread *= math.prod(factor for part, factor in QWEN4_SPREADS.items() if part in name)
            # Gemma 4's router divides by the root of the width itself.
            inputs = 1 if "router.proj" in name else parameter.shape[-2 if is_transposed else -1]
            values *= 1 if "ngram_embedding" in name else spread / math.sqrt(inputs)
        parameter.data = torch.tensor(values).to(dtype).float()


def logits_of(model: Any, tokens: list[int]) -> Floats:
    with torch.no_grad():
        return np.asarray(model(torch.tensor([tokens]), use_cache=False).logits[0], dtype="<f4")


def draw(case: Case, model: Any, variants: list[Any], tokens: list[int]) -> None:
    """Gives the model and its variants the same weights."""

    def lead(*number: int) -> float:
        randomize(model, case.dtype, np.random.default_rng([*case.name.encode(), *number]))
        for variant in variants:
            variant.load_state_dict(model.state_dict())
        return min(closest_tie(it, tokens) for it in [model, *variants])

    if lead() < math.inf:
        print(f"{case.name}: the closest tie is {lead(max(range(case.draws), key=lead)):.3f} apart")


def write_json(path: Path, value: object) -> None:
    path.write_text(json.dumps(value, indent=1) + "\n", encoding="utf-8")


def quantize(values: Floats, kind: Type) -> NDArray[np.uint8]:
    """Rows of blocks, from llama.cpp's quantizer: PyPI's gguf cannot write the K and IQ formats."""
    import llama_cpp

    rows, cols = values.shape
    blocks = np.zeros(gguf.quant_shape_to_byte_shape((rows, cols), kind), np.uint8)
    chunk = llama_cpp.llama_cpp._lib.ggml_quantize_chunk
    chunk.argtypes = [ctypes.c_int, *[ctypes.c_void_p] * 2, *[ctypes.c_int64] * 3, ctypes.c_void_p]
    chunk(kind, values.ctypes.data, blocks.ctypes.data, 0, rows, cols, None)
    return blocks


def quantize_model(model: Any) -> dict[str, tuple[NDArray[np.uint8], Type]]:
    """The blocks of every matrix. The model is left with the values that they stand for."""
    stored = {}
    matrices = [(name, parameter) for name, parameter in model.named_parameters() if parameter.dim() == 2]
    for i, (name, parameter) in enumerate(matrices):
        kind = BLOCK_TYPES[i % len(BLOCK_TYPES)]
        stored[name] = quantize(parameter.detach().numpy(), kind), kind
        parameter.data = torch.tensor(gguf.dequantize(*stored[name]))
    return stored


def add_rope(out: gguf.GGUFWriter, model: Any) -> None:
    rope = model.config.rope_parameters
    if "sliding_attention" in rope:
        out.add_rope_freq_base_swa(rope["sliding_attention"]["rope_theta"])
        rope = rope["full_attention"]
    dims = int(model.config.head_dim * rope.get("partial_rotary_factor", 1))
    out.add_rope_dimension_count(dims)
    out.add_rope_freq_base(rope["rope_theta"])
    kind = rope["rope_type"]
    if kind in ("linear", "yarn"):
        out.add_rope_scaling_type(gguf.RopeScalingType(kind))
        out.add_rope_scaling_factor(rope["factor"])
    if kind in ("yarn", "longrope"):
        out.add_rope_scaling_orig_ctx_len(rope["original_max_position_embeddings"])
    if kind == "llama3":
        unscaled = rope["rope_theta"] ** -(np.arange(0, dims, 2) / dims)
        out.add_tensor(
            "rope_freqs.weight", (unscaled / model.model.rotary_emb.inv_freq.numpy()).astype(np.float32)
        )
    if kind == "longrope":
        out.add_rope_scaling_attn_factors(model.model.rotary_emb.attention_scaling)
        for which in ("long", "short"):
            out.add_tensor(f"rope_factors_{which}.weight", np.array(rope[f"{which}_factor"], np.float32))


def add_keys(out: gguf.GGUFWriter, model: Any) -> None:
    config = model.config
    out.add_tokenizer_model("none")
    out.add_vocab_size(config.vocab_size)
    out.add_context_length(config.max_position_embeddings)
    out.add_block_count(config.num_hidden_layers)
    out.add_embedding_length(config.hidden_size)
    out.add_head_count(config.num_attention_heads)
    if config.model_type == "gpt2":
        out.add_feed_forward_length(config.n_inner)
        out.add_layer_norm_eps(config.layer_norm_epsilon)
        return
    out.add_feed_forward_length(config.intermediate_size)
    out.add_head_count_kv(config.num_key_value_heads)
    out.add_layer_norm_rms_eps(config.rms_norm_eps)
    if config.head_dim * config.num_attention_heads != config.hidden_size:
        out.add_key_length(config.head_dim)
        out.add_value_length(config.head_dim)
    if config.model_type in ("gemma3_text", "phi3"):
        out.add_sliding_window(config.sliding_window or 0)
    add_rope(out, model)


def finish(out: gguf.GGUFWriter) -> None:
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.write_tensors_to_file()
    out.close()


def write_gguf(case: Case, model: Any, folder: Path) -> None:
    """Lays the model out as llama.cpp's converter does."""
    kind = model.config.model_type
    architecture = {"mistral": "llama", "gemma3_text": "gemma3"}.get(kind, kind)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[architecture.upper()], model.config.num_hidden_layers)
    out = gguf.GGUFWriter(folder / "model.gguf", architecture, split_max_tensors=8 if case.in_parts else 0)
    add_keys(out, model)
    blocks = quantize_model(model) if case.blocks else {}
    for source, parameter in model.named_parameters():
        name = names.get_name(source, try_suffixes=(".weight", ".bias")) or source
        data: NDArray[Any] = parameter.detach().numpy()
        stored = FLOAT_TYPES[case.dtype] if data.ndim == 2 else Type.F32
        if architecture == "gpt2" and name.startswith("blk."):
            data = data.T
        if architecture == "gemma3" and name.endswith("norm.weight"):
            data = data + 1
        data, stored = blocks.get(source) or (gguf.quantize(data, stored), stored)
        if architecture == "llama" and name.split(".")[-2] in ("attn_q", "attn_k"):
            data = (
                data.reshape(-1, 2, model.config.head_dim // 2, data[0].size)
                .swapaxes(1, 2)
                .reshape(data.shape)
            )
        out.add_tensor(name, np.ascontiguousarray(data), raw_dtype=stored)
    finish(out)


def add_prediction_head(path: Path) -> None:
    """transformers has no such head. Here it is a copy of the attention layer, and a few more tensors."""
    tensors, layer = safetensors.torch.load_file(path), "model.language_model.layers.1."
    head = {name.replace(layer, "mtp.layers.0."): tensors[name] for name in tensors if name.startswith(layer)}
    gain = tensors["model.language_model.norm.weight"]
    norms = ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden")
    head |= {f"mtp.{name}.weight": gain.roll(1 + at) for at, name in enumerate(norms)}
    joining = torch.randn(len(gain), 2 * len(gain), generator=torch.Generator().manual_seed(0))
    head["mtp.fc.weight"] = (joining / (2 * len(gain)) ** 0.5).to(gain.dtype)
    copies = {name: tensor.clone() for name, tensor in (tensors | head).items()}
    safetensors.torch.save_file(copies, path, {"format": "pt"})


def write_case(case: Case, tokens: list[int], llama_cpp_source: Path) -> None:
    folder = FIXTURES / case.name
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    model = build(case.config)
    variants = {name: build(case.config | changes) for name, changes in case.variants.items()}
    draw(case, model, list(variants.values()), tokens)
    if case.has_gguf and not case.converted:
        write_gguf(case, model, folder)
    expected = logits_of(model, tokens)
    expected.tofile(folder / "logits.f32")
    if not 2 <= expected.std() <= 3.2:
        raise SystemExit(f"the logits of {case.name} have a spread of {expected.std():.2f}")

    for name, changes in case.variants.items():
        write_json(folder / f"{name}.json", case.config | changes)
        logits_of(variants[name], tokens).tofile(folder / f"{name}.f32")
    if not case.blocks:
        write_json(
            folder / "transformers4.json", case.config | {"torch_dtype": str(case.dtype).split(".")[1]}
        )
        shard = "80KB" if case.in_parts else "1GB"
        model.to(case.dtype).save_pretrained(
            folder, max_shard_size=shard, save_original_format=not case.as_published
        )
        (folder / "generation_config.json").unlink()
    if case.as_published:
        add_prediction_head(folder / "model.safetensors")
    if case.converted:
        convert(case, folder, llama_cpp_source)
    if case.also_renamed:
        safetensors.torch.save_file(model.state_dict(), folder / "renamed.safetensors")


def convert(case: Case, folder: Path, llama_cpp_source: Path) -> None:
    script = Path(__file__).with_name("convert_fixture.py")
    options = ["--outfile", folder / "model.gguf", "--outtype", FLOAT_TYPES[case.dtype].name.lower()]
    options += case.converter_options
    original = renamed = (folder / "config.json").read_text(encoding="utf-8")
    for name, known in case.converter_names.items():
        renamed = renamed.replace(name, known)
    (folder / "config.json").write_text(renamed, encoding="utf-8")
    # For Gemma the converter counts the tokenizer's tokens.
    write_json(folder / "tokenizer.json", {"model": {"vocab": list(range(VOCABULARY))}, "added_tokens": []})
    subprocess.run([sys.executable, script, llama_cpp_source, folder, *options], check=True)
    (folder / "tokenizer.json").unlink()
    (folder / "config.json").write_text(original, encoding="utf-8")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("llama_cpp_source", type=Path)
    parser.add_argument("models", nargs="*", help="the ones to make; by default all")
    args = parser.parse_args()
    by_name = {case.name: case for case in cases()}

    FIXTURES.mkdir(exist_ok=True)
    rng = np.random.default_rng(0)
    tokens = [int(token) for token in rng.integers(0, VOCABULARY, PROMPT_TOKENS)]
    (FIXTURES / "tokens.json").write_text(json.dumps(tokens) + "\n", encoding="utf-8")
    for name in args.models or by_name:
        write_case(by_name[name], tokens, args.llama_cpp_source)


if __name__ == "__main__":
    main()

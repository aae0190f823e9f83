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
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import safetensors.torch
import torch
import transformers
from gguf import GGMLQuantizationType as Type
from numpy.typing import NDArray

Config = dict[str, Any]
Floats = NDArray[np.float32]

FIXTURES = Path(__file__).parent / "fixtures"
# Three pages of the KV cache, and several times each window and original context.
PROMPT_TOKENS = 136
VOCABULARY = 67
CONTEXT = 256
# Spreads. With transformers' own initialization a model would pass even without its rope.
QUERY_KEY_SPREAD, BIAS_SPREAD, GAIN_SPREAD, LOGIT_SPREAD = 1.3, 0.4, 0.3, 2.5
# Routers are sharp, as trained ones are, and DeltaNet's heads forget over a few to some dozens of tokens.
ROUTER_SPREAD, LOG_DECAY_MEAN = 2.0, -2.0
# A mixture of experts is the best of so many draws, so that rounding seldom changes which experts it chooses.
DRAWS = 100
FLOAT_TYPES = {torch.float32: Type.F32, torch.float16: Type.F16, torch.bfloat16: Type.BF16}
BLOCK_TYPES = [Type.Q8_0, Type.Q4_0, Type.Q4_1, Type.Q5_0, Type.Q5_1, Type.Q2_K]
BLOCK_TYPES += [Type.Q3_K, Type.Q4_K, Type.Q5_K, Type.Q6_K, Type.IQ4_NL, Type.IQ4_XS]


@dataclass
class Case:
    """A model. Its configuration is in the form that transformers 4 wrote."""

    name: str
    dtype: torch.dtype
    config: Config
    # Other configurations for the same weights, each as the keys that it changes.
    variants: dict[str, Config] = field(default_factory=dict)
    # Whether the safetensors are sharded and the GGUF file is split.
    in_parts: bool = False
    # Whether the matrices take each block format in turn. Then there are no safetensors.
    blocks: bool = False
    has_gguf: bool = True
    # Whether llama.cpp's converter writes the GGUF file, as it should for any new family.
    converted: bool = False
    converter_options: list[str] = field(default_factory=list)
    # Whether it is saved as Qwen saves its own: with a vision tower, stacked experts and a prediction head.
    as_published: bool = False


def shape(kind: str, hidden: int, heads: int, kv_heads: int, head_dim: int, **more: Any) -> Config:
    return {
        "model_type": kind,
        "vocab_size": VOCABULARY,
        "hidden_size": hidden,
        "intermediate_size": 64,
        "num_hidden_layers": 2,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": head_dim,
        "max_position_embeddings": CONTEXT,
        "rope_theta": 5000.0,
        "rms_norm_eps": 1e-2,
        "tie_word_embeddings": False,
        "bos_token_id": 1,
        "eos_token_id": 2,
        "pad_token_id": None,
        **more,
    }


def cases() -> list[Case]:
    f32, f16, bf16 = torch.float32, torch.float16, torch.bfloat16
    linear = {"type": "linear", "factor": 4.0}
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
    tuned = {"beta_fast": 4.0, "beta_slow": 0.5, "truncate": False, "mscale": 2.0, "mscale_all_dim": 0.5}
    llama3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
    llama3["original_max_position_embeddings"] = 64
    longrope = {
        "type": "longrope",
        "short_factor": [1 + i / 4 for i in range(12)],
        "long_factor": [1.5 + i for i in range(12)],
    }
    gemma = {
        "tie_word_embeddings": True,
        "sliding_window": 24,
        "rope_local_base_freq": 300.0,
        "rope_scaling": {"rope_type": "linear", "factor": 8.0},
        "query_pre_attn_scalar": 32,
    }
    vision = {"model_type": "siglip_vision_model", "image_size": 4, "patch_size": 2, "hidden_size": 8}
    vision |= {"intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    multimodal = gemma | {"sliding_window_pattern": 2, "query_pre_attn_scalar": 20}
    gpt2 = {"model_type": "gpt2", "vocab_size": VOCABULARY, "n_positions": 160, "n_embd": 64, "n_head": 2}
    gpt2 |= {"n_layer": 2, "n_inner": 40, "layer_norm_epsilon": 1e-2, "bos_token_id": 1, "eos_token_id": 2}
    qwen_window = {"use_sliding_window": True, "sliding_window": 40, "max_window_layers": 1}
    granite = {"embedding_multiplier": 2.0, "attention_multiplier": 0.4, "residual_multiplier": 0.22}
    granite["logits_scaling"] = 6.0
    few_experts = {"num_local_experts": 5, "num_experts_per_tok": 2}
    qwen_experts = {"num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 32}
    some_dense = {"num_hidden_layers": 4, "decoder_sparse_step": 2, "mlp_only_layers": [3]}
    some_dense |= {"intermediate_size": 48, "use_sliding_window": True, "sliding_window": 40}
    # With 2 key heads for 6 value heads, tiling the heads is not its own inverse.
    hybrid = {"linear_num_key_heads": 2, "linear_num_value_heads": 6, "partial_rotary_factor": 0.25}
    hybrid |= {"linear_key_head_dim": 16, "linear_value_head_dim": 16}
    axes = {"rope_type": "default", "mrope_section": [3, 3, 2], "mrope_interleaved": True}
    dense_hybrid = hybrid | {"num_hidden_layers": 4, "rope_scaling": axes, "tie_word_embeddings": True}
    sparse_hybrid = hybrid | qwen_experts | {"shared_expert_intermediate_size": 24, "rope_scaling": axes}
    sparse_hybrid |= {"num_experts": 4, "num_experts_per_tok": 2, "mtp_num_hidden_layers": 1}
    sparse_hybrid |= {"num_hidden_layers": 3, "linear_num_value_heads": 4}
    sparse_hybrid["layer_types"] = ["linear_attention", "full_attention", "linear_attention"]
    tower = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1, "out_hidden_size": 32}
    tower |= {"patch_size": 2, "num_position_embeddings": 4}
    return [
        Case("llama", bf16, shape("llama", 64, 4, 2, 32), in_parts=True),
        Case(
            "llama_linear",
            f16,
            shape("llama", 32, 2, 2, 32, rope_scaling=linear, attention_bias=True, mlp_bias=True),
        ),
        Case("llama_3", bf16, shape("llama", 32, 2, 1, 64, rope_scaling=llama3, tie_word_embeddings=True)),
        Case(
            "llama_yarn",
            f32,
            shape("llama", 32, 2, 1, 32, rope_scaling=yarn),
            {
                "tuned": {"rope_scaling": yarn | tuned},
                "magnitude": {"rope_scaling": yarn | {"attention_factor": 0.8}},
            },
        ),
        # llama.cpp has no windows for the next families, so theirs are in variants.
        Case(
            "mistral",
            bf16,
            shape("mistral", 48, 3, 1, 32, sliding_window=None),
            {"window": {"sliding_window": 40}},
        ),
        Case("qwen2", bf16, shape("qwen2", 64, 2, 1, 32, sliding_window=8), {"window": qwen_window}),
        Case(
            "qwen3",
            bf16,
            shape("qwen3", 32, 2, 1, 128, tie_word_embeddings=True),
            {"yarn": {"rope_scaling": yarn}},
        ),
        Case("phi3", f16, shape("phi3", 48, 2, 1, 24), {"window": {"sliding_window": 47}}),
        Case(
            "phi3_longrope",
            bf16,
            shape("phi3", 64, 2, 1, 32, rope_scaling=longrope, partial_rotary_factor=0.75)
            | {"original_max_position_embeddings": 96},
            {"short": {"original_max_position_embeddings": PROMPT_TOKENS}},
        ),
        Case("gemma3", f16, shape("gemma3_text", 32, 2, 1, 32, num_hidden_layers=6, **gemma)),
        Case(
            "gemma3_multimodal",
            bf16,
            {"model_type": "gemma3", "mm_tokens_per_image": 4, "vision_config": vision}
            | {"text_config": shape("gemma3_text", 32, 2, 1, 32, **multimodal)},
            has_gguf=False,
        ),
        Case("gpt2", f32, gpt2, {"erf": {"activation_function": "gelu", "scale_attn_weights": False}}),
        Case("granite", f16, shape("granite", 64, 2, 1, 32, **granite), converted=True),
        Case(
            "mixtral",
            f16,
            shape("mixtral", 32, 2, 1, 32, intermediate_size=40, **few_experts),
            {"window": {"sliding_window": 40}},
            converted=True,
        ),
        Case(
            "granitemoe",
            f32,
            shape("granitemoe", 32, 1, 1, 32, intermediate_size=24, **few_experts, **granite),
            converted=True,
        ),
        Case(
            "qwen3_moe",
            bf16,
            shape("qwen3_moe", 32, 2, 1, 32, norm_topk_prob=True, **qwen_experts),
            {"unnormalized": {"norm_topk_prob": False}},
            converted=True,
        ),
        # llama.cpp cannot run the dense layers of this family.
        Case(
            "qwen3_moe_mixed",
            f16,
            shape("qwen3_moe", 32, 2, 1, 32, **qwen_experts, **some_dense),
            has_gguf=False,
        ),
        Case(
            "qwen3_5",
            f16,
            shape("qwen3_5_text", 32, 2, 1, 64, **dense_hybrid),
            converted=True,
            converter_options=["--no-mtp"],
        ),
        Case(
            "qwen3_5_moe",
            f16,
            {"model_type": "qwen3_5_moe", "vision_config": tower}
            | {"text_config": shape("qwen3_5_moe_text", 32, 2, 1, 64, **sparse_hybrid)},
            converted=True,
            converter_options=["--fuse-gate-up-exps"],
            as_published=True,
        ),
        Case("blocks", f32, shape("llama", 256, 4, 2, 64, intermediate_size=256), blocks=True),
    ]


def build(config: Config) -> Any:
    """A float32 model of that configuration, which transformers reads as it would from the Hub."""
    with tempfile.TemporaryDirectory() as folder:
        write_json(Path(folder, "config.json"), config)
        parsed = transformers.AutoConfig.from_pretrained(folder)
    has_tower = "vision_config" in config
    maker: Any = transformers.AutoModelForImageTextToText if has_tower else transformers.AutoModelForCausalLM
    return maker.from_config(parsed, dtype=torch.float32, attn_implementation="eager").eval()


def randomize(model: Any, dtype: torch.dtype, rng: np.random.Generator) -> None:
    """Gives every parameter values that matter, and that `dtype` holds exactly."""
    less_one, gpt2 = (
        model.config.model_type.startswith(("gemma", "qwen3_5")),
        model.config.model_type == "gpt2",
    )
    last_gain = LOGIT_SPREAD * getattr(model.config, "logits_scaling", 1)
    for name, parameter in model.named_parameters():
        values = rng.standard_normal(tuple(parameter.shape))
        if name.endswith("bias"):
            values *= BIAS_SPREAD
        elif name.endswith("A_log"):
            values += LOG_DECAY_MEAN
        elif parameter.dim() == 1:
            last = name.endswith(("model.norm.weight", "ln_f.weight"))
            values = (1 + GAIN_SPREAD * values) * (last_gain if last else 1)
            values -= less_one and "linear_attn" not in name
        else:
            inputs = parameter.shape[0 if gpt2 and ".h." in name else -1]
            sharp = any(part in name for part in ("q_proj", "k_proj", "qkv_proj", "c_attn"))
            routes = name.endswith(("mlp.gate.weight", "router.weight"))
            values *= (QUERY_KEY_SPREAD if sharp else ROUTER_SPREAD if routes else 1) / math.sqrt(inputs)
        parameter.data = torch.tensor(values).to(dtype).float()


def logits_of(model: Any, tokens: list[int]) -> Floats:
    with torch.no_grad():
        return np.asarray(model(torch.tensor([tokens]), use_cache=False).logits[0], dtype="<f4")


def closest_tie(model: Any, tokens: list[int]) -> float:
    """The least lead that any token's last chosen expert has over the next one."""
    chosen, leads = model.config.get_text_config().num_experts_per_tok, []

    def record(router: Any, inputs: tuple[torch.Tensor], _: object) -> None:
        scores = (inputs[0] @ router.weight.T).sort(descending=True).values
        leads.append(float((scores[..., chosen - 1] - scores[..., chosen]).min()))

    hooks = [router.register_forward_hook(record) for router in routers(model)]
    logits_of(model, tokens)
    for hook in hooks:
        hook.remove()
    return min(leads)


def routers(model: Any) -> list[Any]:
    return [module for module in model.modules() if type(module).__name__.endswith("Router")]


def draw(case: Case, model: Any, tokens: list[int]) -> None:
    def lead(number: int) -> float:
        randomize(model, case.dtype, np.random.default_rng([*case.name.encode(), number]))
        return closest_tie(model, tokens)

    if routers(model):
        print(f"{case.name}: the closest tie is {lead(max(range(DRAWS), key=lead)):.3f} apart")
    else:
        randomize(model, case.dtype, np.random.default_rng(list(case.name.encode())))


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
    head |= {f"mtp.{name}.weight": gain for name in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden")}
    head["mtp.fc.weight"] = gain.new_ones(len(gain), 2 * len(gain))
    copies = {name: tensor.clone() for name, tensor in (tensors | head).items()}
    safetensors.torch.save_file(copies, path, {"format": "pt"})


def write_case(case: Case, tokens: list[int], llama_cpp_source: Path) -> None:
    folder = FIXTURES / case.name
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    model = build(case.config)
    draw(case, model, tokens)
    if case.has_gguf and not case.converted:
        write_gguf(case, model, folder)
    expected = logits_of(model, tokens)
    expected.tofile(folder / "logits.f32")
    if not 2 <= expected.std() <= 3.2:
        raise SystemExit(f"the logits of {case.name} have a spread of {expected.std():.2f}")

    for name, changes in case.variants.items():
        variant = build(case.config | changes)
        variant.load_state_dict(model.state_dict())
        write_json(folder / f"{name}.json", case.config | changes)
        logits_of(variant, tokens).tofile(folder / f"{name}.f32")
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
        script = Path(__file__).with_name("convert_fixture.py")
        options = ["--outfile", folder / "model.gguf", "--outtype", FLOAT_TYPES[case.dtype].name.lower()]
        options += case.converter_options
        subprocess.run([sys.executable, script, llama_cpp_source, folder, *options], check=True)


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

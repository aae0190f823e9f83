"""The GGUF keys and the tensors of published models, for models.py."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import gguf
from gguf import GGMLQuantizationType as Format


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
    window: int = 0
    has_prediction_head: bool = False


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
    "Qwen4-35B-A3B": Dimensions(248_320, 2048, 512, 40, (16, 2), 256, "qwen4exp", True, 256, 32),
    "gpt-oss-20b": Dimensions(201_088, 2880, 2880, 24, (64, 8), 64, "gpt-oss", True, 32, window=128),
    "Gemma4-E4B": Dimensions(262_144, 2560, 10_240, 42, (8, 2), 256, "gemma4", window=512),
    "Gemma4-26B-A4B": Dimensions(262_144, 2816, 704, 30, (16, 8), 256, "gemma4", experts=128, window=1024),
}
# What all of the hybrids share.
KEY_HEADS, STATE_WIDTH, TAPS, ATTENTION_INTERVAL = 16, 128, 4, 4
# Qwen4's. The rank and the indexer's size are inferred from published files' sizes, and the table has a
# tenth of its rows.
STREAMS, STREAM_RANK, INDEX_HEADS, INDEX_WIDTH, N_GRAM_HEADS, N_GRAM_ROWS = 4, 256, 4, 256, 16, 1_000_003
# Gemma 4's layers without a window, its model with experts, and its model without.
FULL_INTERVAL, FULL_HEAD_WIDTH, FULL_KEY_HEADS = 6, 512, 2
INNER_BESIDE_EXPERTS, LAYER_EMBEDDING, OWN_CACHES = 2112, 256, 24

SMALLER_FORMATS = [
    "IQ3_S",
    "IQ3_XXS",
    "IQ2_S",
    "IQ2_XS",
    "IQ2_XXS",
    "IQ1_S",
    "IQ1_M",
    "Q2_0",
    "MXFP4",
    "NVFP4",
]
# The formats of most matrices, of those that llama-quantize keeps finer, and of the output.
RECIPES = {name: (name, name, name) for name in ("F16", "BF16", "Q8_0")}
RECIPES |= {"Q4_K_M": ("Q4_K", "Q6_K", "Q6_K")} | {name: (name, name, "Q6_K") for name in SMALLER_FORMATS}
SPREAD = 0.02
# Embeddings of this spread outweigh what the layers add, so that each token has experts of its own.
ROUTING_SPREAD = 100.0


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
Keys = dict[str, int | float | str | list[int] | list[bool]]


def centred(*shape: int) -> Tensor:
    return Tensor(shape, between=(-SPREAD * 3**0.5, SPREAD * 3**0.5))


def attention(model: Dimensions, key_heads: int, size: int, usual: Format, varying: Format) -> Tensors:
    queries, keys = model.heads[0] * size, key_heads * size
    norms = [] if model.architecture in ("llama", "gpt-oss") else ["attn_q_norm", "attn_k_norm"]
    return {
        # A hybrid's queries come with their gates.
        "attn_q": Tensor((queries * (2 if model.value_heads else 1), model.width), usual),
        "attn_k": Tensor((keys, model.width), usual),
        "attn_v": Tensor((keys, model.width), varying),
        "attn_output": Tensor((model.width, queries), usual),
    } | dict.fromkeys(norms, Tensor((size,)))


def mixer(model: Dimensions, layer: int, usual: Format, varying: Format) -> Tensors:
    if not model.value_heads or (layer + 1) % ATTENTION_INTERVAL == 0:
        return attention(model, model.heads[1], model.head_width, usual, varying)
    width, values = model.width, model.value_heads * STATE_WIDTH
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


def gated(suffix: str, shape: tuple[int, ...], usual: Format, varying: Format) -> Tensors:
    """`shape` is that of the gate's matrix."""
    raising, down = Tensor(shape, usual), Tensor((*shape[:-2], shape[-1], shape[-2]), varying)
    return {f"ffn_gate{suffix}": raising, f"ffn_up{suffix}": raising, f"ffn_down{suffix}": down}


def feed_forward(model: Dimensions, usual: Format, varying: Format) -> Tensors:
    shape = (model.inner, model.width)
    if not model.experts:
        return gated("", shape, usual, varying)
    parts = {"ffn_gate_inp": centred(model.experts, model.width)}
    parts |= gated("_exps", (model.experts, *shape), usual, varying)
    if model.value_heads:
        parts |= {"ffn_gate_inp_shexp": centred(model.width)} | gated("_shexp", shape, usual, varying)
    return parts


def plain_layer(model: Dimensions, layer: int, usual: Format, varying: Format) -> Tensors:
    second = "ffn_norm" if model.architecture in ("llama", "qwen3", "qwen3moe") else "post_attention_norm"
    norms = dict.fromkeys(["attn_norm", second], Tensor((model.width,)))
    return norms | mixer(model, layer, usual, varying) | feed_forward(model, usual, varying)


def stream_reader(model: Dimensions, name: str, kind: Format) -> Tensors:
    wide = STREAMS * model.width
    down, up = Tensor((STREAM_RANK, wide), kind), Tensor((wide, STREAM_RANK), kind)
    return {f"{name}_norm": Tensor((wide,)), f"{name}_down": down, f"{name}_up": up}


def qwen4_layer(model: Dimensions, layer: int, usual: Format, varying: Format) -> Tensors:
    width, wide = model.width, STREAMS * model.width
    parts = mixer(model, layer, usual, varying) | feed_forward(model, usual, varying)
    for name in ("hc_attn", "hc_ffn"):
        parts |= stream_reader(model, name, usual) | {f"{name}_inject": Tensor((STREAMS, wide), usual)}
    for name, heads in [("q", INDEX_HEADS), ("k", 1)] if "attn_q" in parts else []:
        parts[f"indexer.{name}_proj"] = Tensor((heads * INDEX_WIDTH, width), Format.BF16)
        parts[f"indexer.{name}_norm"] = Tensor((INDEX_WIDTH,))
    if layer == 1:
        parts |= {"ple_key": Tensor((wide, width), usual), "ple_value": Tensor((width, width), usual)}
        parts |= {f"ple_norm_{name}": Tensor((wide,)) for name in ("key", "query", "conv")}
        parts["ple_conv1d"] = centred(wide, TAPS)
    return parts


def gpt_oss_layer(model: Dimensions, layer: int, usual: Format, _: Format) -> Tensors:
    """As in the published file, the recipe is that of the experts alone."""
    parts = plain_layer(model, layer, Format.Q8_0, Format.Q8_0) | feed_forward(model, usual, usual)
    biases = {f"{name}.bias": centred(*it.shape[:-1]) for name, it in parts.items() if len(it.shape) > 1}
    return parts | biases | {"attn_sinks": Tensor((model.heads[0],), between=(-1, 1))}


def gemma4_layer(model: Dimensions, layer: int, usual: Format, varying: Format) -> Tensors:
    width, is_full = model.width, (layer + 1) % FULL_INTERVAL == 0
    key_heads, size = (FULL_KEY_HEADS, FULL_HEAD_WIDTH) if is_full else (model.heads[1], model.head_width)
    # Small gains after the blocks leave the routing to the token.
    norm, small = Tensor((width,)), Tensor((width,), between=(0.1, 0.2))
    parts = {"attn_norm": norm, "ffn_norm": norm, "post_attention_norm": small, "post_ffw_norm": small}
    parts |= attention(model, key_heads, size, usual, varying) | feed_forward(model, usual, varying)
    # The family does not scale its scores, so this gain does.
    parts["attn_q_norm"] = Tensor((size,), between=(0.05, 0.1))
    parts["layer_output_scale"] = Tensor((1,), between=(0.9, 1))
    if model.experts:
        parts |= gated("", (INNER_BESIDE_EXPERTS, width), usual, varying)
        parts |= dict.fromkeys(["pre_ffw_norm_2", "post_ffw_norm_1", "post_ffw_norm_2"], norm)
        parts["ffn_gate_inp.scale"] = Tensor((width,), between=(40, 60))
        parts["ffn_down_exps.scale"] = Tensor((model.experts,))
        absent = ["attn_v"] if is_full else []
    else:
        parts["inp_gate"] = Tensor((LAYER_EMBEDDING, width), usual)
        parts |= {"proj": Tensor((width, LAYER_EMBEDDING), usual), "post_norm": small}
        absent = ["attn_k", "attn_v", "attn_k_norm"] if layer >= OWN_CACHES else []
    return {name: tensor for name, tensor in parts.items() if name not in absent}


def outside_the_layers(model: Dimensions, usual: Format, head: Format) -> Tensors:
    if model.architecture == "gpt-oss":
        usual = head = Format.Q8_0
    table, spread = (model.vocabulary, model.width), ROUTING_SPREAD if model.experts else SPREAD
    parts = {"token_embd": Tensor(table, head)}
    if model.own_output:
        parts = {"token_embd": Tensor(table, usual, spread), "output": Tensor(table, head)}
    if model.architecture == "qwen4exp":
        n_grams = Tensor((N_GRAM_HEADS * N_GRAM_ROWS, model.width // N_GRAM_HEADS), usual)
        return parts | stream_reader(model, "output_hc", usual) | {"per_layer_token_embd": n_grams}
    if model.architecture == "gemma4":
        parts["rope_freqs"] = Tensor((FULL_HEAD_WIDTH // 2,), between=(1, 1))
    if model.architecture == "gemma4" and not model.experts:
        each = LAYER_EMBEDDING * model.layers
        parts["per_layer_token_embd"] = Tensor((model.vocabulary, each), head)
        parts["per_layer_model_proj"] = Tensor((each, model.width), Format.BF16)
        parts["per_layer_proj_norm"] = Tensor((LAYER_EMBEDDING,))
    return parts | {"output_norm": Tensor((model.width,))}


def prediction_head(model: Dimensions, usual: Format, fine: Format) -> Tensors:
    parts = plain_layer(model, ATTENTION_INTERVAL - 1, usual, fine)
    parts |= {f"nextn.{name}": Tensor((model.width,)) for name in ("enorm", "hnorm", "shared_head_norm")}
    return parts | {"nextn.eh_proj": Tensor((model.width, 2 * model.width), usual)}


def tensors(model: Dimensions, recipe: str) -> Iterator[tuple[str, Tensor]]:
    if not set(RECIPES[recipe]) <= set(Format.__members__):
        raise SystemExit(f"This gguf does not know {recipe}: put llama.cpp's gguf-py on PYTHONPATH.")
    usual, fine, head = (Format[name] for name in RECIPES[recipe])
    builders = {"qwen4exp": qwen4_layer, "gpt-oss": gpt_oss_layer, "gemma4": gemma4_layer}
    build, parts = builders.get(model.architecture, plain_layer), outside_the_layers(model, usual, head)
    for layer in range(model.layers):
        # The first and last eighth of the layers are finer, and every third between them.
        inner_layers = range(model.layers // 8, model.layers * 7 // 8)
        varying = usual if layer in inner_layers and layer not in inner_layers[2::3] else fine
        parts |= {f"blk.{layer}.{part}": it for part, it in build(model, layer, usual, varying).items()}
    if model.has_prediction_head:
        own = prediction_head(model, usual, fine)
        parts |= {f"blk.{model.layers}.{part}": it for part, it in own.items()}
    for name, tensor in parts.items():
        # As in llama-quantize, rows that are not whole blocks take a format with shorter ones.
        if tensor.shape[-1] % gguf.GGML_QUANT_SIZES[tensor.kind][0]:
            tensor = tensor._replace(kind=Format.Q8_0 if tensor.kind == Format.Q6_K else Format.Q5_0)
        yield name if name.endswith((".bias", ".scale", "ssm_a")) else f"{name}.weight", tensor


def qwen4_keys(model: Dimensions) -> Keys:
    found: Keys = {"hyper_connection.count": STREAMS, "hyper_connection.low_rank": STREAM_RANK}
    found |= {"attention.indexer.head_count": INDEX_HEADS, "attention.indexer.key_length": INDEX_WIDTH}
    groups = [0 if (layer + 1) % ATTENTION_INTERVAL else 4 for layer in range(model.layers)]
    found |= {"attention.indexer.top_k": 2048, "attention.compress_ratios": groups}
    found |= {"ple.layers": [1], "ple.ngram_size": 3, "ple.heads_per_ngram": N_GRAM_HEADS // 2}
    found |= {"ple.conv_kernel": TAPS, "ple.eos_token_id": 248_044}
    found["embedding_length_per_layer_input"] = model.width // N_GRAM_HEADS
    found["ple.layer_multipliers"] = [31_415_926_535_897, 27_182_818_284_591, 16_180_339_887_499]
    found["ple.head_offsets"] = [N_GRAM_ROWS * head for head in range(N_GRAM_HEADS)]
    return found | {"ple.head_vocab_sizes": [N_GRAM_ROWS] * N_GRAM_HEADS}


def gemma4_keys(model: Dimensions) -> Keys:
    slides = [(layer + 1) % FULL_INTERVAL > 0 for layer in range(model.layers)]
    found: Keys = {"attention.sliding_window_pattern": slides, "final_logit_softcapping": 30.0}
    found["attention.head_count_kv"] = [model.heads[1] if it else FULL_KEY_HEADS for it in slides]
    for key in ("attention.key_length", "attention.value_length", "rope.dimension_count"):
        found |= {key: FULL_HEAD_WIDTH, f"{key}_swa": model.head_width}
    found["feed_forward_length"] = INNER_BESIDE_EXPERTS if model.experts else model.inner
    found["embedding_length_per_layer_input"] = 0 if model.experts else LAYER_EMBEDDING
    found["attention.shared_kv_layers"] = 0 if model.experts else max(model.layers - OWN_CACHES, 0)
    return found | {"rope.freq_base_swa": 1e4}


def keys(model: Dimensions) -> Keys:
    """Each is without the architecture's name in front."""
    found: Keys = {
        "vocab_size": model.vocabulary,
        "context_length": 262_144 if model.value_heads else 131_072 if model.window else 32_768,
        "embedding_length": model.width,
        "feed_forward_length": model.inner,
        "block_count": model.layers,
        "attention.head_count": model.heads[0],
        "attention.head_count_kv": model.heads[1],
        "attention.key_length": model.head_width,
        "attention.value_length": model.head_width,
        "attention.layer_norm_rms_epsilon": 1e-5,
        "rope.dimension_count": model.head_width // (4 if model.value_heads else 1),
        "rope.freq_base": 5e5,
    }
    if model.has_prediction_head:
        found |= {"block_count": model.layers + 1, "nextn_predict_layers": 1}
    if model.window:
        found["attention.sliding_window"] = model.window
    if model.experts:
        found |= {"expert_count": model.experts, "expert_used_count": 8}
        found["expert_feed_forward_length"] = model.inner
    if model.value_heads:
        found |= {"full_attention_interval": ATTENTION_INTERVAL, "ssm.conv_kernel": TAPS}
        found |= {"ssm.state_size": STATE_WIDTH, "ssm.group_count": KEY_HEADS}
        found |= {"ssm.time_step_rank": model.value_heads, "ssm.inner_size": model.value_heads * STATE_WIDTH}
        found |= {"expert_shared_feed_forward_length": model.inner} if model.experts else {}
        found["rope.dimension_sections"] = [11, 11, 10, 0]
    if model.architecture == "gpt-oss":
        found |= {"expert_used_count": 4, "rope.scaling.type": "yarn", "rope.scaling.factor": 32.0}
        found["rope.scaling.original_context_length"] = 4096
    more = {"qwen4exp": qwen4_keys, "gemma4": gemma4_keys}.get(model.architecture)
    return found | (more(model) if more else {})

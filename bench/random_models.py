"""Models for transformers with random weights, in which every mechanism of their family matters.

Each has the head sizes, the number of experts and the settings of a published model. All but Llama are
narrower than that, and have few layers and a small vocabulary, so that they are made in seconds.
"""

import math
from typing import Any

import torch
import transformers

LOGIT_SPREAD, GAIN_SPREAD, BIAS_SPREAD = 2.5, 0.1, 0.1
USUAL_WIDTH = 1024
# Without these, one flipped tie spreads through its convolutions and loops to every later token.
INKLING_GAINS = {"experts.down_proj": 1 / 80, "conv": 0.3, "message_gate_proj": 0.3, "forget_gate_proj": 0.3}


def heads(queries: int, keys: int, size: int) -> dict[str, Any]:
    return {"num_attention_heads": queries, "num_key_value_heads": keys, "head_dim": size}


def rope(base: float, **others: object) -> dict[str, Any]:
    return {"rope_parameters": {"rope_type": "default", "rope_theta": base, **others}}


def configurations(width: int) -> dict[str, tuple[str, dict[str, Any]]]:
    """Each family's model type and configuration."""
    small = {"vocab_size": 2048, "hidden_size": width, "num_hidden_layers": 4}
    small |= {"max_position_embeddings": 32_768, "intermediate_size": 2 * width}
    # SmolLM2-135M, whole.
    llama = {"vocab_size": 49_152, "hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30}
    llama |= {"max_position_embeddings": 32_768, "tie_word_embeddings": True}
    hybrid = small | rope(1e7, partial_rotary_factor=0.25, mrope_section=[11, 11, 10], mrope_interleaved=True)
    hybrid |= {"linear_num_key_heads": 16, "linear_num_value_heads": 32}
    hybrid |= {"linear_key_head_dim": 128, "linear_value_head_dim": 128}
    eight = {"num_experts_per_tok": 8, "moe_intermediate_size": width // 4}
    shared = {"num_experts": 256, "shared_expert_intermediate_size": width // 4}
    # Its embedding is not tied here: after so few layers, each token would predict only itself.
    granite: dict[str, Any] = {"num_local_experts": 32, "num_experts_per_tok": 8}
    granite |= {"embedding_multiplier": 12.0, "residual_multiplier": 0.22, "logits_scaling": 6.0}
    granite |= {"attention_multiplier": 1 / 64, "intermediate_size": width // 2}
    qwen3 = {"num_experts": 128, "norm_topk_prob": True}
    qwen4 = {"hc_lowrank": width // 8, "output_gate_type": "sigmoid", "eos_token_id": 1}
    n_grams = {"ple_layer_ids": [2], "ngram_vocab_size_base": 10_000, "split_ngram_parts": 2}
    gemma: dict[str, Any] = small | {"final_logit_softcapping": 30.0, "tie_word_embeddings": False}
    gemma["layer_types"] = ["sliding_attention", "full_attention"] * 2
    small_gemma = {"vocab_size_per_layer_input": small["vocab_size"], "num_kv_shared_layers": 2}
    sparse_gemma = {"hidden_size_per_layer_input": 0, "sliding_window": 1024, "enable_moe_block": True}
    sparse_gemma |= {"num_experts": 128, "top_k_experts": 8}
    sparse_gemma |= {"attention_k_eq_v": True, "num_global_key_value_heads": 2}
    gpt_oss = {"num_local_experts": 32, "intermediate_size": width, "max_position_embeddings": 131_072}
    lfm2 = small | heads(width // 64, width // 128, 64) | {"tie_word_embeddings": False}
    lfm2["layer_types"] = ["conv", "conv", "full_attention", "conv"]
    muse = {"bos_token_id": 0, "eos_token_id": 1}
    tower = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 1}
    inkling: dict[str, Any] = {
        "unpadded_vocab_size": 2000,
        "eos_token_id": 1,
        "intermediate_size": width // 4,
    }
    inkling |= {"n_layers_per_attn_res_block": 1, "loop_layer_index_start": 1, "loop_layer_index_end": 3}
    inkling["layer_types"] = ["hybrid_sliding", "hybrid_sliding", "hybrid", "hybrid"]
    return {
        "llama": ("llama", llama | heads(9, 3, 64) | rope(1e5) | {"rms_norm_eps": 1e-5}),
        "mixtral": ("mixtral", small | heads(8, 2, 128) | rope(1e6)),
        "granitemoe": ("granitemoe", small | heads(width // 64, width // 128, 64) | rope(1.5e6) | granite),
        "qwen3_moe": ("qwen3_moe", small | heads(16, 2, 128) | rope(1e6) | eight | qwen3),
        "qwen3_5": ("qwen3_5_text", hybrid | heads(16, 4, 256)),
        "qwen3_5_moe": ("qwen3_5_moe_text", hybrid | heads(16, 2, 256) | eight | shared),
        "qwen4": ("qwen4_text", hybrid | heads(16, 2, 256) | qwen4),
        "qwen4_moe": ("qwen4_moe_text", hybrid | heads(16, 2, 256) | qwen4 | n_grams | eight | shared),
        "gemma4": ("gemma4_text", gemma | heads(8, 2, 256) | small_gemma),
        "gemma4_moe": ("gemma4_text", gemma | heads(16, 8, 256) | sparse_gemma | eight),
        "gpt_oss": ("gpt_oss", small | heads(64, 8, 64) | gpt_oss),
        "lfm2": ("lfm2", lfm2),
        "lfm2_moe": ("lfm2_moe", lfm2 | {"moe_intermediate_size": width // 2, "num_dense_layers": 1}),
        "muse_glimmer": ("muse_glimmer", {"text_config": small | muse, "vision_config": tower}),
        "inkling2": ("inkling2_loop_text", small | inkling),
    }


FAMILIES = list(configurations(USUAL_WIDTH))


def make(family: str, width: int, device: str, **options: object) -> Any:
    """A float32 model on PyTorch's `device`."""
    model_type, settings = configurations(width)[family]
    config = transformers.AutoConfig.for_model(model_type, **settings)
    has_tower = "vision_config" in settings
    maker: Any = transformers.AutoModelForImageTextToText if has_tower else transformers.AutoModelForCausalLM
    with torch.device(device):
        model = maker.from_config(config, **options)
    torch.manual_seed(0)
    learnt = [(name, it) for name, it in model.named_buffers() if name.endswith(("_bias", "_scalar"))]
    for name, parameter in [*model.named_parameters(), *learnt]:
        randomize(name, parameter.data, config.get_text_config())
    return model.eval()


def randomize(name: str, values: Any, config: Any) -> None:
    is_gemma, is_tied = config.model_type.startswith("gemma4"), getattr(config, "tie_word_embeddings", False)
    if name.endswith("A_log"):
        # With the bias below, some heads forget within a few tokens and others over thousands.
        values.uniform_(-4, 2)
    elif name.endswith("dt_bias"):
        values.uniform_(-5, 0)
    elif name.endswith(("bias", "query")):
        values.normal_(0, BIAS_SPREAD)
    elif name.endswith("sinks"):
        values.uniform_(0, 6)
    elif name.endswith(("embed_tokens.weight", "ngram_embedding.weight")) and not is_tied:
        scale = math.sqrt(config.hidden_size) if is_gemma else getattr(config, "embedding_multiplier", 1)
        values.normal_(0, 1 / scale)
    elif values.dim() > 1 and not name.endswith("norm.scale"):
        # Granite scales its scores down further than by the root of a head's size.
        is_sharpened = hasattr(config, "attention_multiplier") and ("q_proj" in name or "k_proj" in name)
        gain = (config.attention_multiplier * math.sqrt(config.head_dim)) ** -0.5 if is_sharpened else 1
        if config.model_type.startswith("inkling"):
            gain *= next((factor for part, factor in INKLING_GAINS.items() if part in name), 1)
        # Gemma's router divides by the root of the width itself.
        values.normal_(0, 1 if "router.proj" in name else gain / math.sqrt(values.shape[-1]))
    else:
        values.normal_(1, GAIN_SPREAD).mul_(usual_gain(name, len(values), config))
        values.sub_(int(is_less_one(name, config.model_type)))


def usual_gain(name: str, size: int, config: Any) -> float:
    # The last gain sets the spread of the logits. Qwen4's comes before a gate and a mean of four.
    if name.endswith(("model.norm.weight", "model.embedding_norm.weight")):
        return float(
            LOGIT_SPREAD * getattr(config, "logits_scaling", 1) / getattr(config, "output_multiplier", 1)
        )
    if name.endswith("mixer.hc_norm.weight"):
        return 2.1 * LOGIT_SPREAD
    # Gemma 4 does not scale its attention.
    return size**-0.5 if config.model_type.startswith("gemma4") and "q_norm" in name else 1


def is_less_one(name: str, model_type: str) -> bool:
    """Whether a gain is stored less one."""
    if model_type.startswith(("qwen3_5", "qwen4")):
        return "linear_attn" not in name
    return model_type.startswith("muse_glimmer") and name.endswith("layernorm.weight")

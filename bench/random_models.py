"""Models for transformers with random weights, in which every mechanism of their family matters.

Each has the head sizes, the number of experts and the settings of a published model. All but Llama are
narrower than that, and have few layers and a small vocabulary, so that they are made in seconds.
"""

import math
from typing import Any

import torch
import transformers

LOGIT_SPREAD, GAIN_SPREAD = 2.5, 0.1
USUAL_WIDTH = 1024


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
    return {
        "llama": ("llama", llama | heads(9, 3, 64) | rope(1e5) | {"rms_norm_eps": 1e-5}),
        "mixtral": ("mixtral", small | heads(8, 2, 128) | rope(1e6)),
        "granitemoe": ("granitemoe", small | heads(width // 64, width // 128, 64) | rope(1.5e6) | granite),
        "qwen3_moe": ("qwen3_moe", small | heads(16, 2, 128) | rope(1e6) | eight | qwen3),
        "qwen3_5": ("qwen3_5_text", hybrid | heads(16, 4, 256)),
        "qwen3_5_moe": ("qwen3_5_moe_text", hybrid | heads(16, 2, 256) | eight | shared),
    }


FAMILIES = list(configurations(USUAL_WIDTH))


def make(family: str, width: int, device: str, **options: object) -> Any:
    """A float32 model on PyTorch's `device`."""
    model_type, settings = configurations(width)[family]
    config = transformers.AutoConfig.for_model(model_type, **settings)
    maker: Any = transformers.AutoModelForCausalLM
    with torch.device(device):
        model = maker.from_config(config, **options)
    torch.manual_seed(0)
    for name, parameter in model.named_parameters():
        randomize(name, parameter.data, config)
    return model.eval()


def randomize(name: str, values: Any, config: Any) -> None:
    if name.endswith("A_log"):
        # With the bias below, some heads forget within a few tokens and others over thousands.
        values.uniform_(-4, 2)
    elif name.endswith("dt_bias"):
        values.uniform_(-5, 0)
    elif "embed_tokens" in name and not config.tie_word_embeddings:
        values.normal_(0, 1 / getattr(config, "embedding_multiplier", 1))
    elif values.dim() > 1:
        # Granite scales its scores down further than by the root of a head's size.
        is_sharpened = hasattr(config, "attention_multiplier") and ("q_proj" in name or "k_proj" in name)
        gain = (config.attention_multiplier * math.sqrt(config.head_dim)) ** -0.5 if is_sharpened else 1
        values.normal_(0, gain / math.sqrt(values.shape[-1]))
    else:
        # The last gain sets the spread of the logits.
        last = LOGIT_SPREAD * getattr(config, "logits_scaling", 1) if name == "model.norm.weight" else 1
        # Qwen 3.5 stores a gain less one, but for that of DeltaNet.
        is_offset = config.model_type.startswith("qwen3_5") and "linear_attn" not in name
        values.normal_(1, GAIN_SPREAD).mul_(last).sub_(int(is_offset))

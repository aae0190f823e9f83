"""The tiny models that make_fixtures.py makes."""

from dataclasses import dataclass, field
from typing import Any

import torch

Config = dict[str, Any]

# Three pages of the KV cache, and several times each window and original context.
PROMPT_TOKENS = 136
VOCABULARY = 67
CONTEXT = 256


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
    # With routers or an indexer it is the best of so many draws, so that rounding seldom changes a choice.
    draws: int = 100
    has_gguf: bool = True
    # Whether llama.cpp's converter writes the GGUF file, as it should for any new family.
    converted: bool = False
    converter_options: list[str] = field(default_factory=list)
    # Whether it is saved as Qwen saves its own: with a vision tower, stacked experts and a prediction head.
    as_published: bool = False
    # Whether it is saved a second time, with the names that transformers gives its tensors in memory.
    also_renamed: bool = False
    # Pieces of config.json that the converter knows by other names.
    converter_names: dict[str, str] = field(default_factory=dict)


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
            draws=3000,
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
        *qwen4_cases(sparse_hybrid, tower),
        *gemma4_cases(),
        *gpt_oss_cases(),
        *lfm2_cases(),
        *muse_glimmer_cases(),
        *inkling_cases(),
    ]


def qwen4_cases(hybrid: Config, tower: Config) -> list[Case]:
    # With this many heads a group's score is seldom 0, where transformers would break ties as it likes.
    text = hybrid | {"indexer_n_heads": 8, "indexer_kv_heads": 1, "indexer_head_dim": 32}
    text |= {"indexer_budget": 24, "indexer_compress_ratio": 4, "hc_count": 4, "hc_lowrank": 16}
    text |= {"ple_layer_ids": [1], "ple_embed_dim": 32, "heads_per_ngram": 2, "ngram_vocab_size_base": 50}
    text |= {"make_ngram_vocab_size_divisible_by": 8, "split_ngram_parts": 3, "output_gate_type": "sigmoid"}
    text |= {"layer_types": ["linear_attention", "indexed_attention", "linear_attention"]}
    del text["mtp_num_hidden_layers"]
    others = ("expert", "moe", "ple_", "ngram")
    dense = {key: value for key, value in text.items() if not any(word in key for word in others)}
    dense |= {"num_hidden_layers": 2, "layer_types": ["linear_attention", "indexed_attention"]}
    dense |= {"hc_count": 3, "indexer_compress_ratio": 2, "output_gate_type": None}
    twice = text | {"ple_layer_ids": [1, 3], "ple_embed_dim": 24, "ngram_size": 4, "ple_conv_kernel_size": 3}
    twice |= {"hc_count": 2, "seed": 7, "eos_token_id": [2, 5], "num_experts": 3}
    return [
        Case(
            "qwen4_moe",
            torch.float16,
            {"model_type": "qwen4_moe", "vision_config": tower}
            | {"text_config": shape("qwen4_moe_text", 32, 2, 1, 64, **text)},
            converted=True,
            converter_options=["--no-mtp"],
            converter_names={"Qwen4Moe": "Qwen4Exp", "qwen4_moe": "qwen4_exp"},
        ),
        # llama.cpp runs this family only with experts, and with n-grams in one layer.
        Case("qwen4_exp", torch.float16, shape("qwen4_exp_text", 32, 1, 1, 64, **twice), has_gguf=False),
        Case("qwen4", torch.float32, shape("qwen4_text", 32, 2, 1, 64, **dense), has_gguf=False),
    ]


def gemma4_cases() -> list[Case]:
    ropes = {"sliding_attention": {"rope_type": "default", "rope_theta": 300.0}}
    full: Config = {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 5000.0}
    common: Config = {"rope_parameters": ropes | {"full_attention": full}, "tie_word_embeddings": True}
    common |= {"sliding_window": 24, "final_logit_softcapping": 7.0, "global_head_dim": 64}
    common |= {"layer_types": ["sliding_attention", "full_attention"], "intermediate_size": 32}
    common["pad_token_id"] = 0
    small = common | {"hidden_size_per_layer_input": 16, "vocab_size_per_layer_input": VOCABULARY}
    small |= {"num_hidden_layers": 6, "layer_types": 3 * common["layer_types"], "num_kv_shared_layers": 2}
    small |= {"use_double_wide_mlp": True}
    common |= {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
    sparse = common | {"hidden_size_per_layer_input": 0, "global_head_dim": 512, "enable_moe_block": True}
    sparse |= {"num_experts": 5, "top_k_experts": 2, "moe_intermediate_size": 24}
    sparse |= {"use_bidirectional_attention": "vision"}

    def text(kind: str, kv_heads: int, more: Config) -> Config:
        config = shape(kind, 32, 2, kv_heads, 32, **more)
        del config["rope_theta"]
        return config

    return [
        Case("gemma4", torch.float16, text("gemma4_text", 1, small), converted=True),
        Case(
            "gemma4_moe",
            torch.bfloat16,
            {"model_type": "gemma4", "text_config": text("gemma4_text", 2, sparse)},
            converted=True,
        ),
        Case(
            "gemma4_unified",
            torch.float16,
            {"model_type": "gemma4_unified", "text_config": text("gemma4_unified_text", 2, common)},
            converted=True,
        ),
    ]


def gpt_oss_cases() -> list[Case]:
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
    # llama.cpp always truncates, so the published setting is a variant.
    variants = {"published": {"rope_scaling": yarn | {"truncate": False}}, "clamped": {"swiglu_limit": 0.7}}
    yarn["truncate"] = True
    more = {"rope_scaling": yarn, "sliding_window": 24, "num_local_experts": 5, "num_experts_per_tok": 2}
    return [
        Case(
            "gpt_oss",
            torch.float16,
            shape("gpt_oss", 32, 4, 2, 32, intermediate_size=40, **more),
            variants,
            converted=True,
        )
    ]


def lfm2_cases() -> list[Case]:
    common = {"norm_eps": 1e-2, "tie_word_embeddings": True, "num_hidden_layers": 3, "conv_L_cache": 3}
    dense = common | {"layer_types": ["conv", "full_attention", "conv"], "block_multiple_of": 16}
    dense |= {"block_ff_dim": 80, "block_ffn_dim_multiplier": 1.0, "block_auto_adjust_ff_dim": True}
    sparse = common | {"layer_types": ["conv", "conv", "full_attention"], "num_dense_layers": 1}
    sparse |= {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
    return [
        Case("lfm2", torch.bfloat16, shape("lfm2", 64, 2, 1, 32, **dense), converted=True),
        Case(
            "lfm2_moe",
            torch.float16,
            shape("lfm2_moe", 32, 1, 1, 32, **sparse),
            {"unnormalized": {"norm_topk_prob": False, "routed_scaling_factor": 1.5}},
            converted=True,
        ),
    ]


def muse_glimmer_cases() -> list[Case]:
    text = {"num_hidden_layers": 4, "sliding_window": 24, "qk_scale_factor": 1.7, "output_multiplier": 0.5}
    text |= {"final_logit_softcapping": 7.0}
    tower = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    tower |= {"patch_size": 2, "pos_emb_height": 2, "pos_emb_width": 2}
    config = {"model_type": "muse_glimmer", "vision_config": tower}
    config |= {"out_hidden_size": 32, "projector_hidden_size": 8}
    config |= {"text_config": shape("muse_glimmer_text", 32, 2, 1, 32, **text)}
    return [Case("muse_glimmer", torch.float16, config, converted=True)]


def inkling_cases() -> list[Case]:
    loop = {"core_start": 2, "core_end": 6, "num_passes": 3, "gate_rank": 8, "is_varloop": False}
    text: Config = {"num_hidden_layers": 7, "n_layers_per_attn_res_block": 2, "loop_config": loop}
    text["layer_types"] = ["hybrid" if layer in (1, 5) else "hybrid_sliding" for layer in range(7)]
    text |= {"vocab_size": VOCABULARY + 5, "unpadded_vocab_size": VOCABULARY, "sliding_window_size": 24}
    text |= {"swa_num_attention_heads": 1, "swa_num_key_value_heads": 1, "swa_head_dim": 32}
    text |= {"d_rel": 4, "rel_extent": 40, "log_scaling_n_floor": 8, "log_scaling_alpha": 0.3}
    text |= {"n_routed_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 16, "route_scale": 2.0}
    text |= {"qk_l2_clip_threshold": 3.0, "rel_l2_clip_threshold": 1.5, "final_logit_softcapping": 7.0}
    text |= {"mlp_gate_softcap": 1.0, "mlp_up_softcap": 2.0}
    config = shape("inkling2_loop_text", 32, 4, 2, 16, **text)
    del config["intermediate_size"], config["rope_theta"]
    return [Case("inkling2_loop", torch.float16, config, converted=True, also_renamed=True)]

#!/usr/bin/env python3
"""Make adapter_fixtures/: LoRA adapters of the tiny hybrids and mixtures of experts, with PEFT's logits.

Nothing here uses Surefoot.

    pip install torch transformers peft
"""

import json
from pathlib import Path
from typing import Any

import peft
import torch
import transformers

HERE = Path(__file__).parent
TOKENS = 12
ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
DELTA_NET = ["in_proj_qkv", "in_proj_z", "in_proj_a", "in_proj_b", "out_proj"]
SHARED_EXPERT = [f"shared_expert.{part}_proj" for part in ("gate", "up", "down")] + ["shared_expert_gate"]
# Each adapter's model, and what its configuration has beside the usual.
ADAPTERS: dict[str, tuple[str, dict[str, Any]]] = {
    "mixtral": ("mixtral", {"target_modules": ATTENTION}),
    "qwen3_5": ("qwen3_5", {"target_modules": "all-linear"}),
    "qwen3_5_moe": ("qwen3_5_moe", {"target_modules": ATTENTION + DELTA_NET + SHARED_EXPERT}),
    "qwen3_5_whole": (
        "qwen3_5",
        {
            "target_modules": ["v_proj"],
            "modules_to_save": [
                "q_proj",
                "q_norm",
                "1.linear_attn.out_proj",
                "in_proj_a",
                "linear_attn.norm",
            ],
        },
    ),
    "qwen4": ("qwen4", {"target_modules": "all-linear", "modules_to_save": ["hc_norm"]}),
    "gemma4": ("gemma4", {"target_modules": "all-linear"}),
    "lfm2": ("lfm2", {"target_modules": "all-linear"}),
    "inkling2_loop": ("inkling2_loop", {"target_modules": ["linear", "sink_proj"], "lora_alpha": 1}),
    "qwen3_moe_experts": (
        "qwen3_moe",
        {"target_modules": [], "target_parameters": ["experts.down_proj"], "r": 1},
    ),
}


def main() -> None:
    tokens = torch.tensor([json.loads((HERE / "fixtures/tokens.json").read_text())[:TOKENS]])
    for name, (base, settings) in ADAPTERS.items():
        torch.manual_seed(0)
        [architecture] = json.loads((HERE / "fixtures" / base / "config.json").read_text())["architectures"]
        model = getattr(transformers, architecture).from_pretrained(
            HERE / "fixtures" / base, dtype=torch.float32
        )
        usual = {"r": 2, "lora_alpha": 3, "init_lora_weights": False}
        model = peft.get_peft_model(model, peft.LoraConfig(**(usual | settings))).eval()
        for key, parameter in model.named_parameters():
            if "modules_to_save" in key:
                parameter.data += 0.5 * parameter.std() * torch.randn_like(parameter)
        model.peft_config["default"].base_model_name_or_path = base
        folder = HERE / "adapter_fixtures" / name
        model.save_pretrained(folder, save_embedding_layers=False)
        (folder / "README.md").unlink()
        (folder / "logits.f32").write_bytes(model(tokens).logits.detach().numpy().tobytes())


if __name__ == "__main__":
    main()

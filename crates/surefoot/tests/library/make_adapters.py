#!/usr/bin/env python3
"""Make fixtures/adapters: LoRA adapters of the tiny models, with PEFT's logits and training losses.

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
MODELS = HERE.parents[2] / "engine/tests/models/fixtures"
FOLDER = HERE / "fixtures/adapters"
STEPS, WARMUP, RATE, DECAY, CLIP = 20, 3, 0.01, 0.1, 0.5
LOGIT_TOKENS = 40
TEXTS = ["the quick brown fox jumps over the lazy dog", "Pack my box", "with five dozen jugs of water"]

PATTERNS = {
    "rank_pattern": {"k_proj": 5, r"layers\.1\.mlp\.up_proj": 1},
    "alpha_pattern": {"^model.layers.0.self_attn.q_proj": 11, "down_proj": 1},
}
# Each adapter's model, and what its configuration has beside the usual.
ADAPTERS: dict[str, tuple[str, dict[str, Any]]] = {
    "llama_3": ("llama_3", PATTERNS | {"use_rslora": True}),
    "llama_3_head": ("llama_3", {"target_modules": ["q_proj", "v_proj", "lm_head"], "r": 8}),
    "qwen2": ("qwen2", {"target_modules": ["k_proj", "o_proj"], "layers_to_transform": [1]}),
    **{name: (name, {}) for name in ["mistral", "qwen3", "gemma3", "phi3", "gpt2"]},
}


def train(model: Any) -> list[float]:
    """Every step has all the texts, and its loss is the mean over their tokens."""
    vocabulary = json.loads((HERE / "fixtures/tokenizer.json").read_text())["model"]["vocab"]
    rows = [torch.tensor([[vocabulary[letter] for letter in text]]) for text in TEXTS]
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer, losses = torch.optim.AdamW(trained, weight_decay=DECAY), []
    for step in range(STEPS):
        share = (step + 1) / (WARMUP + 1) if step < WARMUP else (STEPS - step) / (STEPS - WARMUP)
        optimizer.param_groups[0]["lr"] = RATE * share
        sums = torch.stack([model(row, labels=row).loss * (row.numel() - 1) for row in rows])
        loss: Any = sums.sum() / sum(row.numel() - 1 for row in rows)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, CLIP)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(round(loss.item(), 5))
    return losses


def main() -> None:
    tokens = torch.tensor([json.loads((MODELS / "tokens.json").read_text())[:LOGIT_TOKENS]])
    for name, (base, settings) in ADAPTERS.items():
        torch.manual_seed(0)
        loader: Any = transformers.AutoModelForCausalLM
        model = loader.from_pretrained(MODELS / base, dtype=torch.float32, attn_implementation="eager")
        usual = {"r": 3, "lora_alpha": 4, "target_modules": "all-linear", "init_lora_weights": False}
        model = peft.get_peft_model(model, peft.LoraConfig(**(usual | settings))).eval()
        model.peft_config["default"].base_model_name_or_path = base
        folder = FOLDER / name
        model.save_pretrained(folder, save_embedding_layers=name == "llama_3_head")
        (folder / "README.md").unlink()
        (folder / "logits.f32").write_bytes(model(tokens).logits.detach().numpy().tobytes())
        if name != "llama_3_head":
            (folder / "losses.json").write_text(json.dumps(train(model)) + "\n")
    (FOLDER / "texts.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in TEXTS))


if __name__ == "__main__":
    main()

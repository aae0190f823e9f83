#!/usr/bin/env python3
"""Make fixtures/adapter_forms: adapters with more than updates of linear layers, and those of encoders.

The results are those of PEFT and sentence-transformers after they have read the saved files again.
Nothing here uses Surefoot.

    pip install torch transformers peft sentence-transformers
"""

import json
import shutil
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import peft
import torch
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer

HERE = Path(__file__).resolve().parent
MODELS = HERE.parents[2] / "engine/tests/models/fixtures"
ENCODERS = HERE / "fixtures/embedding"
FOLDER = HERE / "fixtures/adapter_forms"
TOKENS = json.loads((MODELS / "tokens.json").read_text())[:12]
BOTH = ["embed_tokens", "lm_head"]
TYING = {"ensure_weight_tying": True}


@dataclass
class Form:
    base: str
    settings: dict[str, Any] = field(default_factory=dict)
    vocabulary: int | None = None
    saves_embeddings: bool = False


# Of the bases, mistral and phi3 are not tied.
DECODERS = {
    "both": Form("mistral", {"modules_to_save": BOTH}, saves_embeddings=True),
    "layers": Form("mistral", {"modules_to_save": ["norm", "input_layernorm", "0.self_attn.k_proj"]}),
    "grown": Form("mistral", vocabulary=70, saves_embeddings=True),
    "shrunk": Form("mistral", {"target_modules": ["q_proj", "lm_head"]}, 66, saves_embeddings=True),
    "output_rows": Form("mistral", {"trainable_token_indices": {"lm_head": [3, 9]}}),
    "tied_head": Form("qwen3", {"modules_to_save": ["lm_head", "q_norm"]}),
    "tied_embedding": Form("qwen3", {"modules_to_save": ["embed_tokens"]}, 70, saves_embeddings=True),
    "kept_tied": Form("qwen3", {"modules_to_save": ["embed_tokens"]} | TYING),
    "new_tokens": Form("qwen3", {"trainable_token_indices": [68, TOKENS[2], 67]}, 69),
    "tied_update": Form("qwen3", {"target_modules": ["v_proj", "embed_tokens"]} | TYING),
    "embedding_update": Form("gemma3", {"target_modules": ["embed_tokens"], "modules_to_save": ["norm"]}),
    "biases": Form("gpt2", {"target_modules": ["c_fc", "wpe"], "bias": "all"}),
    "conv1d": Form("gpt2", {"target_modules": ["c_fc"], "modules_to_save": ["0.attn.c_proj", "ln_f"]}),
    "fused": Form("phi3", {"target_modules": ["o_proj"], "modules_to_save": ["1.self_attn.qkv_proj"]}),
}
EMBEDDERS = {
    "bert": Form("bert_mean", {"target_modules": ["query", "dense", "word_embeddings"]}),
    "bert_whole": Form("bert_dense", {"target_modules": ["value"], "modules_to_save": ["LayerNorm"]}),
    "qwen3": Form("qwen3_last", {"target_modules": "all-linear"}),
}
RERANKER = Form("bert_mean", {"target_modules": ["key"], "task_type": "SEQ_CLS"})


def save(name: str, form: Form, model: Any) -> Path:
    """Adds an adapter, and moves all that training would."""
    usual = {"r": 2, "lora_alpha": 3, "target_modules": ["v_proj"]}
    model = peft.get_peft_model(model, peft.LoraConfig(**(usual | form.settings)))
    with torch.no_grad():
        for weight in model.parameters():
            if weight.requires_grad:
                weight.add_(torch.randn_like(weight) * 0.25)
    model.peft_config["default"].base_model_name_or_path = form.base
    folder = FOLDER / name
    model.save_pretrained(folder, save_embedding_layers=form.saves_embeddings)
    (folder / "README.md").unlink()
    config = folder / "adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text())) + "\n")
    return folder


def decoder(form: Form) -> Any:
    loader: Any = transformers.AutoModelForCausalLM
    model = loader.from_pretrained(MODELS / form.base, dtype=torch.float32, attn_implementation="eager")
    if form.vocabulary:
        model.resize_token_embeddings(form.vocabulary, mean_resizing=False)
        with torch.no_grad():
            model.get_input_embeddings().weight[67:].normal_(0, 0.5)
            model.get_output_embeddings().weight[67:].normal_(0, 0.5)
    return model


def adapt_decoder(name: str, form: Form) -> dict[str, Any]:
    folder = save(name, form, decoder(form))
    model = peft.PeftModel.from_pretrained(decoder(form), folder).eval()
    last = (form.vocabulary or 67) - 1
    tokens = [min(token, last) for token in TOKENS[:-2]] + [last, 0]
    (folder / "logits.f32").write_bytes(model(torch.tensor([tokens])).logits.detach().numpy().tobytes())
    return {"base": form.base, "tokens": tokens}


def adapt_encoder(name: str, form: Form) -> dict[str, Any]:
    known, base = json.loads((ENCODERS / "expected.json").read_text()), ENCODERS / form.base
    ranks = form is RERANKER
    loader: Any = transformers.AutoModelForSequenceClassification if ranks else transformers.AutoModel
    folder = save(name, form, loader.from_pretrained(base, num_labels=1))
    with tempfile.TemporaryDirectory() as scratch:
        shutil.copytree(base, scratch, dirs_exist_ok=True)
        config = json.loads((folder / "adapter_config.json").read_text())
        shutil.copy(folder / "adapter_model.safetensors", scratch)
        config["base_model_name_or_path"] = str(base)
        Path(scratch, "adapter_config.json").write_text(json.dumps(config))
        if ranks:
            for file in ["modules.json", "sentence_bert_config.json"]:
                Path(scratch, file).unlink()
            pairs = [(known["query"], text) for text in known["texts"]]
            rows = CrossEncoder(scratch).predict(pairs, activation_fn=torch.nn.Identity())[:, None]
        else:
            rows = SentenceTransformer(scratch).encode(known["texts"])
    return {"base": form.base, "rows": rows.astype(float).round(5).tolist()}


def main() -> None:
    shutil.rmtree(FOLDER, ignore_errors=True)
    torch.manual_seed(0)
    results = {
        "decoders": {name: adapt_decoder(name, form) for name, form in DECODERS.items()},
        "embedders": {name: adapt_encoder(name, form) for name, form in EMBEDDERS.items()},
        "reranker": adapt_encoder("reranker", RERANKER),
    }
    (FOLDER / "expected.json").write_text(json.dumps(results) + "\n")


if __name__ == "__main__":
    main()

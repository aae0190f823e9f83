#!/usr/bin/env python3
"""Make random prediction heads for the models in fixtures/, with the logits that llama.cpp gives for them.

transformers has no such head. Nothing here uses Surefoot. Run it after make_fixtures.py:

    python crates/engine/tests/models/make_heads.py LLAMA_CPP_SOURCE

The head is given each of the prompt's first tokens with the model's hidden row before it, and then its
own likeliest token with its own last hidden row.
"""

import argparse
import ctypes
import json
import shutil
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import llama_cpp as llama
import numpy as np
import safetensors.torch
import torch
from fixture_cases import VOCABULARY, Case, cases
from make_fixtures import FIXTURES, Floats, convert

# Fewer than Qwen4's tiny indexer chooses.
TOKENS = 20
PREDICTING = 1


def draw_head(model: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Each tensor of an attention layer with its values shuffled, and what joins the head to the model."""
    torch.manual_seed(0)
    layer = next(name for name in model if "self_attn.q_proj" in name).split("self_attn")[0]
    embedding = next(tensor for name, tensor in model.items() if name.endswith("embed_tokens.weight"))
    width, mixer = embedding.shape[1], "hyper_connection_mixer."
    like = {name.replace(layer, "mtp.layers.0."): it for name, it in model.items() if name.startswith(layer)}
    like |= {f"mtp.{mixer}{name.split(mixer)[1]}": it for name, it in model.items() if mixer in name}
    head = {name: it.flatten()[torch.randperm(it.numel())].reshape(it.shape) for name, it in like.items()}
    streams = head.get(f"mtp.{mixer}hc_norm.weight")
    gains = {"pre_fc_norm_embedding": width, "pre_fc_norm_hidden": width if streams is None else len(streams)}
    gains |= {"norm": width} if streams is None else {}
    head |= {f"mtp.{name}.weight": 0.3 * torch.randn(size) for name, size in gains.items()}
    matrices = {"fc": 2 * width} if streams is None else {"fc_embedding": width, "fc_hidden": width}
    head |= {
        f"mtp.{name}.weight": torch.randn(width, it) / (2 * width) ** 0.5 for name, it in matrices.items()
    }
    return {name: tensor.to(embedding.dtype) for name, tensor in head.items()}


class Context:
    """One of llama.cpp's, for a model or for its head."""

    def __init__(self, model: Any, kind: int) -> None:
        settings = llama.llama_context_default_params()
        settings.n_ctx, settings.ctx_type, settings.flash_attn_type = 256, kind, 0
        self.context, self.position = llama.llama_init_from_model(model, settings), 0
        self.width = llama.llama_model_n_embd_out(model)
        llama.llama_set_embeddings_nextn(self.context, True, False)

    def feed(self, token: int, before: Floats | None = None) -> tuple[Floats, Floats]:
        """The token's logits and its hidden row."""
        batch = llama.llama_batch_ext_init(self.context)
        llama.llama_batch_ext_add_token(batch, 0, token)
        llama.llama_batch_ext_set_pos(batch, 0, (llama.llama_pos * 4)(*[self.position] * 4))
        llama.llama_batch_ext_set_output_logits(batch, 0, True)
        if before is not None:
            row = llama.llama_embd(before.ctypes.data_as(ctypes.POINTER(ctypes.c_float)), 1, self.width)
            llama.llama_batch_ext_set_embd_state(batch, 0, row)
        if llama.llama_process(self.context, llama.LLAMA_PROCESS_TYPE_DECODE, batch) != 0:
            raise SystemExit("llama.cpp refused a token")
        self.position += 1
        logits = np.ctypeslib.as_array(llama.llama_get_logits_ith(self.context, 0), (VOCABULARY,))
        hidden = np.ctypeslib.as_array(llama.llama_get_embeddings_nextn_ith(self.context, 0), (self.width,))
        return logits.copy(), hidden.copy()


def predict(path: Path) -> Floats:
    settings = llama.llama_model_default_params()
    settings.load_mtp = True
    model = llama.llama_model_load_from_file(bytes(path), settings)
    trunk, head = Context(model, 0), Context(model, PREDICTING)
    tokens = json.loads((FIXTURES / "tokens.json").read_text(encoding="utf-8"))[:TOKENS]
    hidden = [trunk.feed(token)[1] for token in tokens[:-1]]
    rows = [head.feed(token, before) for token, before in zip(tokens[1:], hidden, strict=True)]
    rows.append(head.feed(int(rows[-1][0].argmax()), rows[-1][1]))
    return np.stack([logits for logits, _ in rows])


def write_head(case: Case, llama_cpp_source: Path) -> None:
    base, folder = FIXTURES / case.name, FIXTURES / "heads" / case.name
    folder.mkdir(parents=True, exist_ok=True)
    if case.as_published:
        predict(base / "model.gguf").tofile(folder / "logits.f32")
        return
    model = safetensors.torch.load_file(base / "model.safetensors")
    head = draw_head(model)
    safetensors.torch.save_file(head, folder / "head.safetensors")
    config = json.loads((base / "config.json").read_text(encoding="utf-8"))
    config.get("text_config", config)["mtp_num_hidden_layers"] = 1
    with tempfile.TemporaryDirectory() as name:
        whole = Path(name)
        safetensors.torch.save_file(model | head, whole / "model.safetensors")
        (whole / "config.json").write_text(json.dumps(config), encoding="utf-8")
        convert(replace(case, converter_options=[]), whole, llama_cpp_source)
        predict(whole / "model.gguf").tofile(folder / "logits.f32")
        convert(replace(case, converter_options=["--mtp"]), whole, llama_cpp_source)
        shutil.copy(whole / "model.gguf", folder / "mtp-model.gguf")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("llama_cpp_source", type=Path)
    source = parser.parse_args().llama_cpp_source
    llama.llama_backend_init()
    for case in cases():
        if case.name in ("qwen3_5", "qwen3_5_moe", "qwen4_moe"):
            write_head(case, source)


if __name__ == "__main__":
    main()

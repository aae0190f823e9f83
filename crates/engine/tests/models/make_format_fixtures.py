#!/usr/bin/env python3
"""Make the files in format_fixtures/: stored weights, beside what `gguf` and transformers make of them.

Nothing here uses Surefoot. llama.cpp's own `gguf` knows formats that PyPI's lacks.

    pip install torch transformers accelerate
    PYTHONPATH=LLAMA_CPP_SOURCE/gguf-py python crates/engine/tests/models/make_format_fixtures.py
"""

import json
import shutil
from pathlib import Path

import gguf
import make_fixtures as models
import numpy as np
import safetensors.torch
import torch
import transformers
from gguf import GGMLQuantizationType as Type
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

FOLDER = Path(__file__).parent / "format_fixtures"
LATTICE_TYPES = [Type.IQ3_S, Type.IQ3_XXS, Type.IQ2_S, Type.IQ2_XS, Type.IQ2_XXS, Type.IQ1_S, Type.IQ1_M]
TYPES = [*models.FLOAT_TYPES.values(), *models.BLOCK_TYPES, *LATTICE_TYPES, Type.Q2_0, Type.MXFP4, Type.NVFP4]
# Fewer rows than the usual 128, so that a tiny matrix has several blocks.
FP8_BLOCK = (32, 128)


def write_decoded_blocks(rng: np.random.Generator) -> None:
    """Random bytes in each format, so that every bit is used, beside the values that gguf decodes."""
    out = gguf.GGUFWriter(FOLDER / "decoded.gguf", "none")
    for kind in TYPES:
        length, size = gguf.GGML_QUANT_SIZES[kind]
        blocks = rng.integers(0, 256, (2048 // length, size), dtype=np.uint8)
        # The scales that have rules of their own.
        if kind == Type.MXFP4:
            blocks[:3, 0] = [0, 1, 2]
        if kind == Type.NVFP4:
            blocks[0, :4] = [0, 1, 0x7F, 0xFF]
        with np.errstate(all="ignore"):
            blocks = blocks[np.isfinite(gguf.dequantize(blocks, kind)).all(axis=1)][: 1024 // length]
        blocks = blocks.reshape(4, -1)
        out.add_tensor(kind.name.lower(), blocks, raw_dtype=kind)
        out.add_tensor(f"{kind.name.lower()}.values", gguf.dequantize(blocks, kind).astype(np.float32))
    codes = np.array([[code for code in range(256) if code & 0x7F != 0x7F] + [0, 0]], np.uint8)
    out.add_tensor("f8_e4m3.weight", codes, raw_dtype=Type.F8_E4M3)
    out.add_tensor("f8_e4m3.scale", np.array([0.3], np.float32))
    out.add_tensor("f8_e4m3.values", gguf.dequantize(codes, Type.F8_E4M3) * np.float32(0.3))
    models.finish(out)


def write_packed_experts(rng: np.random.Generator) -> None:
    """Two experts of five rows in MXFP4, as gpt-oss has them."""
    blocks = torch.tensor(rng.integers(0, 256, (2, 5, 3, 16), dtype=np.uint8))
    scales = torch.tensor(rng.integers(110, 140, (2, 5, 3), dtype=np.uint8))
    values = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32).transpose(1, 2).contiguous()
    tensors = {"proj_blocks": blocks, "proj_scales": scales, "values": values}
    safetensors.torch.save_file(tensors, FOLDER / "packed.safetensors")


def in_fp8(weight: torch.Tensor, rng: np.random.Generator) -> tuple[torch.Tensor, torch.Tensor]:
    """Its elements and its scales. Those differ widely, so that a block with another's shows."""
    rows, cols = weight.shape
    grid = (rows // FP8_BLOCK[0], cols // FP8_BLOCK[1])
    scales = weight.abs().max() / 448 * torch.tensor(8 ** rng.random(grid), dtype=torch.float32)
    return (weight / scales.kron(torch.ones(FP8_BLOCK))).to(torch.float8_e4m3fn), scales


def write_fp8_model(rng: np.random.Generator) -> None:
    """A dense layer and one of experts, laid out as Qwen publishes them."""
    experts = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 128}
    config = models.shape("qwen3_moe", 128, 2, 1, 64, intermediate_size=256, mlp_only_layers=[0], **experts)
    folder, model = FOLDER / "fp8", models.build(config)
    tokens = json.loads((models.FIXTURES / "tokens.json").read_text(encoding="utf-8"))
    models.draw(models.Case("fp8", torch.bfloat16, config), model, tokens)
    model.to(torch.bfloat16).save_pretrained(folder)
    (folder / "generation_config.json").unlink()

    tensors = safetensors.torch.load_file(folder / "model.safetensors")
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        tensors[name], tensors[f"{name}_scale_inv"] = in_fp8(tensors[name].float(), rng)
    safetensors.torch.save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    scheme = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic"}
    scheme_config = {"quantization_config": scheme | {"weight_block_size": FP8_BLOCK}}
    models.write_json(folder / "config.json", config | scheme_config)

    loaded = transformers.AutoModelForCausalLM.from_pretrained(
        folder,
        dtype=torch.float32,
        attn_implementation="eager",
        quantization_config=transformers.FineGrainedFP8Config(dequantize=True),
    )
    models.logits_of(loaded, tokens).tofile(folder / "logits.f32")


def main() -> None:
    shutil.rmtree(FOLDER, ignore_errors=True)
    FOLDER.mkdir()
    for write in (write_decoded_blocks, write_packed_experts, write_fp8_model):
        write(np.random.default_rng(list(write.__name__.encode())))


if __name__ == "__main__":
    main()

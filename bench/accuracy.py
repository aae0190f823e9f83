#!/usr/bin/env python3
"""Measure how far `surefoot logits` is from transformers in float32.

Prints the KL divergence, averaged over every position of a prompt, by prefill and token by token,
and exits with 1 if either is past the bound for the model's format. Needs torch, transformers and numpy.

    accuracy.py HuggingFaceTB/SmolLM2-135M-Instruct --device cpu
    accuracy.py HuggingFaceTB/SmolLM2-135M-Instruct --device cpu --quant q8_0
    accuracy.py model-Q4_K_M.gguf      # transformers dequantizes it, with PyPI's gguf
    accuracy.py /tmp/random --make-random --device cuda
"""

import argparse
import json
import math
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from judge import BLOCK_BOUND, F32_BOUND, HALF_BOUND, Floats, gguf_bound, mean_kl

RANDOM_PROMPT_TOKENS = 256
PROMPT = """\
The lighthouse on the northern cape was built in 1874, after three ships had been lost on the reef in \
a single winter. Its first lamp burned whale oil and could be seen for eleven miles. The keeper climbed \
142 steps every two hours to wind the clockwork that turned the lens, and wrote the weather in a book \
that is now kept in the town library.

Light from the sun looks white, but it is a mixture of colours. Molecules in the air scatter short \
waves far more strongly than long ones, so blue light reaches the eye from every part of the sky. At \
sunset the light crosses much more air, most of the blue is lost on the way, and what remains is red.

def fibonacci(n):
    a, b = 0, 1
    for _ in range(n):
        a, b = b, a + b
    return a

"Are you sure that this is the right road?" she asked. He unfolded the map, turned it twice, and \
admitted that he was not. They had bread, two apples and half a bottle of water, and the last bus had \
left at a quarter past six. If 3x + 5 = 20, then x = 5, because 20 - 5 = 15 and 15 / 3 = 5.
"""


def make_random(folder: Path) -> None:
    """Saves a BF16 model of SmolLM2-135M's shape in which attention and rope matter."""
    shape: dict[str, Any] = {"vocab_size": 49152, "hidden_size": 576, "intermediate_size": 1536}
    shape |= {"num_hidden_layers": 30, "num_attention_heads": 9, "num_key_value_heads": 3}
    shape |= {"max_position_embeddings": 8192, "rope_theta": 1e5, "tie_word_embeddings": True}
    maker: Any = transformers.AutoModelForCausalLM
    model = maker.from_config(transformers.LlamaConfig(rms_norm_eps=1e-5, **shape))
    torch.manual_seed(0)
    for name, parameter in model.named_parameters():
        if parameter.dim() == 2:
            parameter.data.normal_(0, 1 / math.sqrt(parameter.shape[1]))
        else:
            # The last gain sets the spread of the logits.
            parameter.data.normal_(1, 0.1).mul_(2.5 if name == "model.norm.weight" else 1)
    model.to(torch.bfloat16).save_pretrained(folder)


def round_to_q8_0(model: Any) -> None:
    """Gives each matrix the values that `--quant q8_0` stores for it."""
    for name, parameter in model.named_parameters():
        if parameter.dim() != 2 or name.endswith("wpe.weight"):
            continue
        # GPT-2's layers keep their matrices transposed.
        rows = parameter.data.T if ".h." in name else parameter.data
        if rows.shape[1] % 32:
            rows.copy_(rows.half())
            continue
        blocks = rows.reshape(-1, 32)
        scale = (blocks.abs().amax(1, keepdim=True) / 127).half().float()
        levels = (blocks * scale.reciprocal()).nan_to_num(0).round().clamp(-127, 127)
        rows.copy_((levels * scale).reshape(rows.shape))


def pretrained(loader: Any, model: str, **options: Any) -> Any:
    path = Path(model)
    if path.is_file():
        return loader.from_pretrained(path.parent, gguf_file=path.name, **options)
    return loader.from_pretrained(model, **options)


def prompt(args: argparse.Namespace, config: Any) -> list[int]:
    """The text's tokens, or random ones for a folder that has no tokenizer."""
    if Path(args.model).is_dir() and not any(Path(args.model).glob("tokenizer*")):
        text_config = config.get_text_config()
        count = min(RANDOM_PROMPT_TOKENS, text_config.max_position_embeddings)
        return [int(token) for token in np.random.default_rng(0).integers(0, text_config.vocab_size, count)]
    text = args.text.read_text(encoding="utf-8-sig") if args.text else PROMPT
    return list(pretrained(transformers.AutoTokenizer, args.model)(text).input_ids)


def surefoot_logits(args: argparse.Namespace, tokens: list[int], flags: list[str]) -> Floats:
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder, "logits.npy")
        command = [args.surefoot, "logits", args.model, "--device", args.device, "--output", str(output)]
        command += ["--tokens", ",".join(map(str, tokens)), *flags]
        command += ["--quant", args.quant] if args.quant else []
        if status := subprocess.run(command, check=False).returncode:
            raise SystemExit(status)
        return np.asarray(np.load(output), np.float32)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", help="a folder, a Hugging Face id or a GGUF file")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--quant", choices=["q8_0"], help="the reference then has the same rounded weights")
    parser.add_argument("--text", type=Path, help="a file to use as the prompt")
    parser.add_argument("--surefoot", default="target/release/surefoot", help="the binary")
    parser.add_argument("--make-random", action="store_true", help="first make the model, in a new folder")
    args = parser.parse_args()
    if args.make_random:
        if Path(args.model).exists():
            parser.error(f"{args.model} exists already")
        make_random(Path(args.model))

    is_gguf = Path(args.model).is_file()
    options = {"dtype": torch.float32 if is_gguf else "auto", "attn_implementation": "eager"}
    if is_gguf and hasattr(transformers, "GgufConfig"):
        options["quantization_config"] = transformers.GgufConfig(dequantize=True)
    model = pretrained(transformers.AutoModelForCausalLM, args.model, **options)
    stored = "gguf" if is_gguf else str(model.dtype).removeprefix("torch.")
    bound = gguf_bound(Path(args.model)) if is_gguf else F32_BOUND if stored == "float32" else HALF_BOUND
    model = (model if is_gguf else model.float()).eval()
    if args.quant:
        round_to_q8_0(model)
        bound = BLOCK_BOUND
    tokens = prompt(args, model.config)
    with torch.no_grad():
        expected = model(torch.tensor([tokens]), use_cache=False).logits[0].numpy()

    ways = {"prefill": [], "token_by_token": ["--step", "1"]}
    divergences = {
        way: mean_kl(expected, surefoot_logits(args, tokens, flags)) for way, flags in ways.items()
    }
    result = {
        "model": args.model,
        "weights": args.quant or stored,
        "device": args.device,
        "tokens": len(tokens),
    }
    print(
        json.dumps(result | {way: float(f"{kl:.1e}") for way, kl in divergences.items()} | {"bound": bound})
    )
    if not all(kl < bound for kl in divergences.values()):
        raise SystemExit("The mean KL divergence is past the bound.")


if __name__ == "__main__":
    main()

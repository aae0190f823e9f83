#!/usr/bin/env python3
"""Measure how far `surefoot logits` is from transformers in float32.

Prints the KL divergence, averaged over every position of a prompt, by prefill and token by token,
and exits with 1 if either is past the bound for the model's format. Needs torch, transformers and numpy.

    accuracy.py HuggingFaceTB/SmolLM2-135M-Instruct --device cpu
    accuracy.py HuggingFaceTB/SmolLM2-135M-Instruct --device cpu --quant q8_0
    accuracy.py model-Q4_K_M.gguf      # transformers dequantizes it, with PyPI's gguf
    accuracy.py /tmp/random --make-random --device cuda
    accuracy.py /tmp/moe --make-random qwen3_5_moe --weights f32,bf16,q8_0 --device cuda,vulkan --length 9000
"""

import argparse
import json
import re
import subprocess
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import random_models
import torch
import transformers
from judge import Floats, bound, gguf_formats, mean_kl

RANDOM_PROMPT_TOKENS = 256
RANDOM_WEIGHTS = ["f32", "bf16", "q8_0"]
CACHE_ALLOWANCES = {"f16": 0, "q8_0": 2e-3}
# Of the likeliest token, on average.
MOST_CERTAINTY = 0.8
# Beyond this, the scores of transformers' plain attention take too much memory.
LONGEST_EAGER_PROMPT = 2048
# Quantizing leaves these as they are: routers, a shared expert's gate, convolutions, tables, and some
# small matrices of the newer families.
NEVER_QUANTIZED = re.compile(
    r"(\.gate|router|router\.proj|shared_expert_gate|conv1d|conv\.conv|wpe|per_layer|ngram_embedding)\.weight$"
    r"|(_bias|bias\.proj|norm\.scale|query|static_weight)$"
    r"|\.indexer\.|per_layer_model_projection|_message_gate\."
)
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


@dataclass(frozen=True)
class Subject:
    """What Surefoot is given, and a float32 model that has the same values until the next subject is made."""

    path: str
    formats: set[str]
    quant: str | None
    model: Any


def round_to_q8_0(model: Any) -> None:
    """Gives each matrix the values that `--quant q8_0` stores for it."""
    for name, parameter in model.named_parameters():
        if parameter.dim() < 2 or NEVER_QUANTIZED.search(name):
            continue
        is_transposed = ".h." in name or (model.config.model_type == "gpt_oss" and ".experts." in name)
        rows = parameter.data.mT if is_transposed else parameter.data
        if rows.shape[-1] % 32:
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


def options(args: argparse.Namespace) -> dict[str, Any]:
    # transformers then takes PyTorch's own attention, unless the model has sinks.
    attention = None if (args.length or 0) > LONGEST_EAGER_PROMPT else "eager"
    return {"attn_implementation": attention, "experts_implementation": "eager"}


def stored(args: argparse.Namespace, device: str) -> Iterator[Subject]:
    is_gguf = Path(args.model).is_file()
    settings = options(args) | {"dtype": torch.float32 if is_gguf else "auto"}
    if is_gguf and hasattr(transformers, "GgufConfig"):
        settings["quantization_config"] = transformers.GgufConfig(dequantize=True)
    model = pretrained(transformers.AutoModelForCausalLM, args.model, **settings)
    names = {torch.float32: "f32", torch.float16: "f16", torch.bfloat16: "bf16"}
    formats = gguf_formats(Path(args.model)) if is_gguf else {names[model.dtype]}
    model = (model if is_gguf else model.float()).to(device).eval()
    if args.quant:
        round_to_q8_0(model)
    yield Subject(args.model, {args.quant} if args.quant else formats, args.quant, model)


def made(args: argparse.Namespace, device: str) -> Iterator[Subject]:
    """One random model, in ever coarser formats. Its folder holds the BF16 one, and a folder for F32."""
    model = random_models.make(args.make_random, args.width, device, **options(args))
    if "f32" in args.weights:
        model.save_pretrained(Path(args.model, "f32"))
        yield Subject(str(Path(args.model, "f32")), {"f32"}, None, model)
    # Converting the whole model would round rope's frequencies too.
    for parameter in model.parameters():
        parameter.data = parameter.data.bfloat16()
    model.save_pretrained(args.model)
    model.float()
    if "bf16" in args.weights:
        yield Subject(args.model, {"bf16"}, None, model)
    if "q8_0" in args.weights:
        round_to_q8_0(model)
        yield Subject(args.model, {"q8_0"}, "q8_0", model)


def prompt(args: argparse.Namespace, config: Any) -> list[int]:
    """The text's tokens, or random ones for a folder that has no tokenizer."""
    if Path(args.model).is_dir() and not any(Path(args.model).glob("tokenizer*")):
        text_config = config.get_text_config()
        vocabulary = getattr(text_config, "unpadded_vocab_size", text_config.vocab_size)
        count = args.length or min(RANDOM_PROMPT_TOKENS, text_config.max_position_embeddings)
        return [int(token) for token in np.random.default_rng(0).integers(0, vocabulary, count)]
    text = args.text.read_text(encoding="utf-8-sig") if args.text else PROMPT
    tokens = list(pretrained(transformers.AutoTokenizer, args.model)(text).input_ids)
    if len(tokens) < (args.length or 0):
        raise SystemExit(f"The text has only {len(tokens)} tokens: give a longer one with --text.")
    return tokens[: args.length]


def measure(
    args: argparse.Namespace, subject: Subject, device: str, tokens: list[int], expected: Floats
) -> bool:
    """Prints a line of JSON, and says whether both divergences are within the bound."""

    def divergence(count: int, *flags: str) -> float:
        with tempfile.TemporaryDirectory() as folder:
            output = Path(folder, "logits.npy")
            command = [args.surefoot, "logits", subject.path, "--device", device, "--output", str(output)]
            command += ["--tokens", ",".join(map(str, tokens[:count])), *flags]
            command += ["--quant", subject.quant] if subject.quant else []
            command += ["--kv-cache", args.kv_cache, *(f"--memory-limit={it}" for it in args.memory_limit)]
            if subprocess.run(command, check=False).returncode:
                return float("nan")
            return mean_kl(expected[:count], np.load(output))

    steps = min(args.steps or len(tokens), len(tokens))
    found = {"prefill": divergence(len(tokens)), "token_by_token": divergence(steps, "--step", "1")}
    limit = bound(subject.formats, any(".experts." in name for name, _ in subject.model.named_parameters()))
    limit += CACHE_ALLOWANCES[args.kv_cache]
    is_within = all(kl < limit for kl in found.values())
    result = {"model": args.make_random or args.model, "weights": ", ".join(sorted(subject.formats))}
    result |= {"device": device, "tokens": len(tokens), "steps": steps}
    result |= {way: float(f"{kl:.1e}") for way, kl in found.items()} | {"bound": limit, "ok": is_within}
    print(json.dumps(result) + "\n", end="", flush=True)
    return is_within


def arguments() -> argparse.Namespace:
    def listed(text: str) -> list[str]:
        return text.split(",")

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    add = parser.add_argument
    add("model", help="a folder, a Hugging Face id or a GGUF file")
    add("--device", type=listed, default="cpu", help="one, or several with commas")
    add("--quant", choices=["q8_0"], help="the reference then has the same rounded weights")
    add("--kv-cache", choices=CACHE_ALLOWANCES, default="f16", help="Surefoot's; the reference keeps float32")
    add("--memory-limit", action="append", default=[], metavar="ID=SIZE", help="passed on, for a split")
    add("--text", type=Path, help="a file to use as the prompt")
    add("--length", type=int, metavar="N", help="tokens in the prompt")
    add("--steps", type=int, metavar="N", help="feed only its first N token by token")
    add("--jobs", type=int, default=1, metavar="N", help="measurements that run at once")
    add("--surefoot", default="target/release/surefoot", help="the binary")
    families = random_models.FAMILIES
    add("--make-random", nargs="?", const="llama", choices=families, help="first make it, in a new folder")
    add("--weights", type=listed, help=f"of a random model: some of {','.join(RANDOM_WEIGHTS)}")
    add("--width", type=int, default=random_models.USUAL_WIDTH, help="of a random model other than Llama")
    args = parser.parse_args()
    if args.make_random and Path(args.model).exists():
        parser.error(f"{args.model} exists already")
    if args.weights and (args.quant or not args.make_random or set(args.weights) - set(RANDOM_WEIGHTS)):
        parser.error(f"--weights takes some of {','.join(RANDOM_WEIGHTS)}, with --make-random and no --quant")
    if any(count is not None and count < 1 for count in (args.length, args.steps, args.jobs)):
        parser.error("--length, --steps and --jobs must be 1 or more")
    if args.width < 1 or args.width % 128:
        parser.error("--width must be a multiple of 128")
    args.weights = args.weights or [args.quant or "bf16"]
    return args


def main() -> None:
    args = arguments()
    # The reference may use a GPU, but not its shortened floats.
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
    place, results = "cuda" if torch.cuda.is_available() else "cpu", []
    with ThreadPoolExecutor(args.jobs) as jobs:
        for subject in (made if args.make_random else stored)(args, place):
            tokens = prompt(args, subject.model.config)
            with torch.no_grad():
                logits = subject.model(torch.tensor([tokens], device=place), use_cache=False).logits
            if args.make_random and not logits.softmax(-1).amax(-1).mean() < MOST_CERTAINTY:
                raise SystemExit("The random model is so sure of its tokens that no error would show.")
            expected = logits[0].cpu().numpy()
            torch.cuda.empty_cache()
            results += [jobs.submit(measure, args, subject, it, tokens, expected) for it in args.device]
    if not all(result.result() for result in results):
        raise SystemExit("A run failed, or its mean KL divergence is past the bound.")


if __name__ == "__main__":
    main()

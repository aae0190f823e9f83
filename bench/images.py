#!/usr/bin/env python3
"""Time the way from an image's file to the first token, in `surefoot serve` and in transformers.

Both sides decode a JPEG file of 1,024 pixels a side, prepare it, and compute the prompt. Surefoot's time also
includes HTTP. Each round has a new picture, so that nothing is cached. The sides take turns after one round
that is not timed, and the median counts. Without a model, one with the shape of Qwen3.5-9B and random weights
is made.

    images.py target/release/surefoot cpu HuggingFaceTB/SmolVLM-256M-Instruct --dtypes float32 bfloat16
    images.py target/release/surefoot cuda
    images.py target/release/surefoot vulkan HuggingFaceTB/SmolVLM-256M-Instruct --describe photo.jpg
"""

import argparse
import base64
import io
import json
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from prompt_cache import Server, serving

SIDE, QUESTION = 1024, "Describe this image."
# Its tokenizer and its template serve for the model with random weights.
TINY_QWEN = Path(__file__).parents[1] / "crates/surefoot/tests/library/fixtures/vision/qwen3_5"

# From a file and the most tokens to the reply, and the tokens of the prompt.
Side = Callable[[bytes, int], tuple[str, int]]


def picture(seed: int) -> bytes:
    """Smooth colours, which compress about as a photo does."""
    coarse = np.random.default_rng(seed).integers(0, 256, (SIDE // 8, SIDE // 8, 3), np.uint8)
    file = io.BytesIO()
    Image.fromarray(coarse).resize((SIDE, SIDE)).save(file, "JPEG", quality=85)
    return file.getvalue()


def make_qwen(folder: str, device: str) -> str:
    """transformers' default sizes are those of Qwen3.5-9B."""
    import torch
    import transformers as tf

    tokenizer = tf.PreTrainedTokenizerFast(
        tokenizer_file=str(TINY_QWEN / "tokenizer.json"), eos_token="<end>"
    )
    sizes, halves = {"shortest_edge": 1 << 16, "longest_edge": 1 << 24}, [0.5] * 3
    pixels = tf.Qwen2VLImageProcessor(size=sizes, patch_size=16, image_mean=halves, image_std=halves)
    template = (TINY_QWEN / "chat_template.jinja").read_text(encoding="utf-8")
    processor = tf.Qwen3VLProcessor(pixels, tokenizer, tf.Qwen3VLVideoProcessor(), template)
    config = tf.Qwen3_5Config(
        vision_config={"out_hidden_size": 4096}, image_token_id=processor.image_token_id
    )
    with torch.device(device):
        tf.AutoModelForImageTextToText.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    processor.save_pretrained(folder)
    return folder


def ours(server: Server, file: bytes, tokens: int) -> tuple[str, int]:
    image = {
        "type": "image_url",
        "image_url": {"url": f"data:image/*;base64,{base64.b64encode(file).decode()}"},
    }
    messages = [{"role": "user", "content": [image, {"type": "text", "text": QUESTION}]}]
    body = {"messages": messages, "max_tokens": tokens, "temperature": 0}
    reply = json.load(server.post("/v1/chat/completions", body))
    return reply["choices"][0]["message"]["content"], reply["usage"]["prompt_tokens"]


def theirs(name: str, device: str, dtype: str) -> Side:
    import transformers as tf

    processor: Any = tf.AutoProcessor.from_pretrained(name)
    model: Any = tf.AutoModelForImageTextToText.from_pretrained(name, dtype=dtype).to(device)

    def side(file: bytes, tokens: int) -> tuple[str, int]:
        parts = [{"type": "image", "image": Image.open(io.BytesIO(file))}, {"type": "text", "text": QUESTION}]
        options = {
            "add_generation_prompt": True,
            "tokenize": True,
            "return_dict": True,
            "return_tensors": "pt",
        }
        inputs = processor.apply_chat_template([{"role": "user", "content": parts}], **options).to(device)
        output, prompt = model.generate(**inputs, max_new_tokens=tokens, do_sample=False), inputs["input_ids"]
        return processor.decode(output[0, prompt.shape[1] :], skip_special_tokens=True), prompt.shape[1]

    return side


def race(sides: dict[str, Side], rounds: int) -> None:
    times: dict[str, list[float]] = {name: [] for name in sides}
    for seed in range(rounds + 1):
        file, counts = picture(seed), set()
        for name, side in sides.items():
            start = time.perf_counter()
            counts.add(side(file, 1)[1])
            times[name].append(time.perf_counter() - start)
        if len(counts) > 1:
            raise SystemExit(f"The prompts have {counts} tokens.")
    medians = {name: statistics.median(own[1:]) for name, own in times.items()}
    for name, median in medians.items():
        ratio = median / medians["Surefoot"]
        print(f"{name}: {median:.3f} s ({ratio:.2f}), first {times[name][0]:.2f} s, {min(counts)} tokens")


def main() -> None:
    import torch

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("binary")
    parser.add_argument(
        "device", help="as Surefoot names it; the peer's is CUDA if that is a GPU and there is one"
    )
    parser.add_argument("model", nargs="?")
    parser.add_argument("--dtypes", nargs="+", default=["bfloat16"], help="the peer's")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--describe", type=Path, help="compares the greedy replies to this picture instead")
    parser.add_argument("--keep", help="the folder for the model that is made")
    args, flags = parser.parse_known_args()
    args.flags = flags

    device = "cuda" if args.device != "cpu" and torch.cuda.is_available() else "cpu"
    with tempfile.TemporaryDirectory() as scratch:
        args.model = args.model or make_qwen(args.keep or scratch, device)
        dtypes = ["float32"] if args.describe else args.dtypes
        peers = {f"transformers, {dtype}": theirs(args.model, device, dtype) for dtype in dtypes}
        with serving(args, "--device", args.device) as server:
            sides: dict[str, Side] = {"Surefoot": partial(ours, server), **peers}
            if not args.describe:
                return race(sides, args.rounds)
            replies = {name: side(args.describe.read_bytes(), 64) for name, side in sides.items()}
    for name, (text, tokens) in replies.items():
        print(f"{name}, after {tokens} tokens: {text!r}")
    if len({(text.strip(), tokens) for text, tokens in replies.values()}) > 1:
        raise SystemExit("They differ.")


if __name__ == "__main__":
    main()

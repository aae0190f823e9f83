#!/usr/bin/env python3
"""Time all-MiniLM-L6-v2 in Surefoot, sentence-transformers and ONNX Runtime, tokenizing included.

Each side goes from a list of strings to vectors in memory. A peer first finds its best batch size.
The sides then take turns, and the median of the rounds counts.

    cargo build --release -p surefoot --example time_embed
    embed.py
    embed.py --device cuda
"""

import argparse
import itertools
import json
import random
import statistics
import struct
import subprocess
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
ONNX_MODEL = "Xenova/all-MiniLM-L6-v2"
MAX_TOKENS = 256
SHORT_TEXT = "How do I reset my password?"
TIMER = Path(__file__).resolve().parents[1] / "target/release/examples/time_embed"

# Gives the seconds that some texts took, and their vectors.
Side = Callable[[list[str]], tuple[float, Any]]
# Gives the vectors of some texts, at a batch size.
Peer = Callable[[list[str], int], Any]


def model_file(model: str, name: str) -> str:
    from huggingface_hub import hf_hub_download

    return f"{model}/{name}" if Path(model).is_dir() else str(hf_hub_download(model, name))


def corpus(model: str, count: int) -> list[str]:
    """Words with the frequencies of Zipf's law, in texts whose lengths are log-normal round 20 words."""
    vocabulary = json.loads(Path(model_file(model, "tokenizer.json")).read_bytes())["model"]["vocab"]
    words = [word for word in vocabulary if word.isascii() and word.isalpha() and len(word) > 1]
    weights = list(itertools.accumulate(1 / rank for rank in range(1, len(words) + 1)))
    draw = random.Random(0)

    def text() -> str:
        length = max(1, round(draw.lognormvariate(3.0, 0.9)))
        endings = draw.choices(["", ",", ".", "ish"], [85, 6, 4, 5], k=length)
        chosen = draw.choices(words, cum_weights=weights, k=length)
        return " ".join(map(str.__add__, chosen, endings)).capitalize()

    return [text() for _ in range(count)]


def surefoot(timer: Path, *arguments: str) -> Side:
    process = subprocess.Popen([timer, *arguments], stdin=subprocess.PIPE, stdout=subprocess.PIPE)

    def embed(texts: list[str]) -> tuple[float, Any]:
        assert process.stdin and process.stdout
        process.stdin.write(json.dumps(texts).encode() + b"\n")
        process.stdin.flush()
        seconds, size = struct.unpack("<dQ", process.stdout.read(16))
        return seconds, np.frombuffer(process.stdout.read(4 * size), "<f4").reshape(len(texts), -1)

    return embed


def sentence_transformers(model: str, device: str) -> Peer:
    """It sorts the texts by length itself."""
    from sentence_transformers import SentenceTransformer

    loaded = SentenceTransformer(model, device=device)
    loaded = loaded.float() if device == "cpu" else loaded.half()
    return lambda texts, batch: loaded.encode(texts, batch_size=batch)


def onnx_runtime(model: str) -> Peer:
    import onnxruntime
    from tokenizers import Tokenizer

    session = onnxruntime.InferenceSession(model_file(ONNX_MODEL, "onnx/model.onnx"))
    tokenizer = Tokenizer.from_file(model_file(model, "tokenizer.json"))
    tokenizer.no_padding()
    tokenizer.enable_truncation(MAX_TOKENS)

    def embed(texts: list[str], batch: int) -> Any:
        tokens = [encoding.ids for encoding in tokenizer.encode_batch_fast(texts)]
        order = sorted(range(len(texts)), key=lambda at: -len(tokens[at]))
        vectors = np.empty((len(texts), session.get_outputs()[0].shape[-1]), np.float32)
        for chosen in (order[first : first + batch] for first in range(0, len(texts), batch)):
            ids = np.zeros((len(chosen), len(tokens[chosen[0]])), np.int64)
            for row, at in zip(ids, chosen, strict=True):
                row[: len(tokens[at])] = tokens[at]
            mask = (ids != 0).astype(np.int64)
            rows = session.run(None, {"input_ids": ids, "attention_mask": mask, "token_type_ids": 0 * ids})[0]
            vectors[chosen] = (mask[:, None, :].astype(np.float32) @ rows)[:, 0]
        return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)

    return embed


def at_batch(peer: Peer, batch: int) -> Side:
    def embed(texts: list[str]) -> tuple[float, Any]:
        start = time.perf_counter()
        vectors = peer(texts, batch)
        return time.perf_counter() - start, vectors

    return embed


def at_best_batch(name: str, peer: Peer, texts: list[str], batches: list[int], every: int) -> Side:
    """Tries some runs of texts of like length, which need as little padding as the whole corpus does."""
    run = max(batches)
    trial = [text for at, text in enumerate(sorted(texts, key=len)) if at // run % every == every // 2]
    peer(texts[:run], run)
    seconds = (
        {batch: at_batch(peer, batch)(trial)[0] for batch in batches} if len(batches) > 1 else {run: 0.0}
    )
    print(f"{name}, seconds by batch size:", {batch: round(taken, 3) for batch, taken in seconds.items()})
    return at_batch(peer, min(seconds, key=seconds.__getitem__))


def least_cosine(ours: Any, theirs: Any) -> float:
    ours, theirs = np.asarray(ours, np.float64), np.asarray(theirs, np.float64)
    return float(
        ((ours * theirs).sum(1) / np.linalg.norm(ours, axis=1) / np.linalg.norm(theirs, axis=1)).min()
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default=MODEL, help="its name, or a folder that holds it")
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--timer", type=Path, default=TIMER, help="the time_embed example")
    parser.add_argument("--texts", type=int, default=10_000)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--batches", type=int, nargs="+", help="the batch sizes that peers try")
    parser.add_argument(
        "--sides", nargs="+", choices=["sentence-transformers", "onnxruntime", "surefoot", "q8_0"]
    )
    args = parser.parse_args()

    texts, on_cpu = corpus(args.model, args.texts), args.device == "cpu"
    batches, every = (
        (args.batches or [4, 8, 16, 32], 16) if on_cpu else (args.batches or [128, 256, 512, 1024], 1)
    )
    sides: dict[str, Side] = {}
    for name in args.sides or ["sentence-transformers", "surefoot"] + ["onnxruntime", "q8_0"] * on_cpu:
        if name in ("surefoot", "q8_0"):
            sides[name] = surefoot(args.timer, args.model, args.device, name.removeprefix("surefoot"))
            sides[name](texts[:64])
        else:
            peer = (
                onnx_runtime(args.model)
                if name == "onnxruntime"
                else sentence_transformers(args.model, args.device)
            )
            sides[name] = at_best_batch(name, peer, texts, batches, every)

    rounds = [{name: side(texts) for name, side in sides.items()} for _ in range(args.rounds)]
    first = next(iter(sides))
    print(f"| | Texts a second | One short text, ms | Least cosine with {first} |\n|---|--:|--:|--:|")
    for name, side in sides.items():
        rate = len(texts) / statistics.median(results[name][0] for results in rounds)
        latency = statistics.median(side([SHORT_TEXT])[0] for _ in range(101))
        cosine = least_cosine(rounds[0][name][1], rounds[0][first][1])
        print(f"| {name} | {rate:,.0f} | {1e3 * latency:.2f} | {cosine:.6f} |")


if __name__ == "__main__":
    main()

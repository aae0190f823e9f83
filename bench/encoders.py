#!/usr/bin/env python3
"""Time MPNet and ModernBERT in `surefoot serve` and in sentence-transformers, on short texts and the longest.

The models have their published shapes and tokenizers, and random weights: float32 on the CPU and float16 on a
GPU. Both sides tokenize, and Surefoot's time also includes HTTP. sentence-transformers first finds its best
batch size. The sides then take turns, and the median of the rounds counts. The cosine is with
sentence-transformers in float32.

    encoders.py target/release/surefoot cpu
    encoders.py target/release/surefoot cuda --output rows.md
"""

import argparse
import base64
import http.client
import json
import shutil
import socket
import statistics
import subprocess
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from embed import Side, at_batch, at_best_batch, corpus, least_cosine

MODELS = {"MPNet": "sentence-transformers/all-mpnet-base-v2", "ModernBERT": "answerdotai/ModernBERT-base"}
# For the CPU and for a GPU: the tokens in a round, and in each batch size that the peer tries.
ROUND_TOKENS = (6_000, 260_000)
BATCH_TOKENS = ((400, 1_500), (8_000, 32_000))
SHORT_TOKENS = 35
# Several requests are under way at once, so that one's reply is written while another's texts are computed.
REQUESTS = 4
MOST_TEXTS = 512
# A case gets no further round after this.
CASE_SECONDS = 4
MOST_ROUNDS = 5
HEADER = """| Device | Model | Texts | Surefoot | sentence-transformers | Ratio | Least cosine |
|---|---|---|--:|--:|--:|--:|"""


def make(name: str, sources: Path | None, folder: Path, layers: int | None, on_cpu: bool) -> Path:
    """A model with the published one's settings and tokenizer."""
    import torch
    import transformers
    from huggingface_hub import snapshot_download

    source = sources / name if sources else snapshot_download(MODELS[name], allow_patterns=["*.json"])
    shutil.copytree(source, folder / name, ignore=shutil.ignore_patterns("*.safetensors"))
    settings = json.loads((folder / name / "config.json").read_bytes())
    settings["num_hidden_layers"] = layers or settings["num_hidden_layers"]
    torch.manual_seed(0)
    model = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(**settings))
    (model if on_cpu else model.half()).save_pretrained(folder / name)
    return folder / name


@contextmanager
def served(command: list[str]) -> Iterator[Side]:
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    process = subprocess.Popen([*command, "--truncate", "--port", str(port)])

    def post(body: bytes) -> bytes:
        connection = http.client.HTTPConnection("127.0.0.1", port)
        connection.request("POST", "/v1/embeddings", body, {"Content-Type": "application/json"})
        with connection.getresponse() as response:
            if response.status != 200:
                raise SystemExit(response.read().decode())
            return response.read()

    def embed(texts: list[str]) -> tuple[float, Any]:
        step = min(MOST_TEXTS, -(-len(texts) // REQUESTS))
        parts = [texts[first : first + step] for first in range(0, len(texts), step)]
        bodies = [json.dumps({"input": part, "encoding_format": "base64"}).encode() for part in parts]
        start = time.perf_counter()
        with ThreadPoolExecutor(REQUESTS) as pool:
            replies = list(pool.map(post, bodies))
        seconds = time.perf_counter() - start
        rows = [row["embedding"] for reply in replies for row in json.loads(reply)["data"]]
        return seconds, np.stack([np.frombuffer(base64.b64decode(row), "<f4") for row in rows])

    try:
        while process.poll() is None:
            try:
                embed(["ready"])
                break
            except ConnectionError:
                time.sleep(0.05)
        else:
            raise SystemExit("The server has ended.")
        yield embed
    finally:
        process.terminate()
        process.wait()


def long_texts(peer: Any, short: list[str], count: int) -> list[str]:
    """Texts that are just past the model's limit."""
    tokens = len(peer.tokenizer(" ".join(short[:200]), verbose=False)["input_ids"])
    length = round(1.1 * peer.max_seq_length * len(" ".join(short[:200])) / tokens)
    whole = " ".join(short)
    whole *= 1 + count * length // len(whole)
    return [whole[at * length : (at + 1) * length] for at in range(count)]


def compare(ours: Side, peer: Any, judge: Any, texts: list[str], batches: list[int]) -> list[float]:
    """Each side's texts a second, and the least cosine. On a GPU a `judge` in float32 gives the vectors."""

    def encode(texts: list[str], batch: int) -> Any:
        return peer.encode(texts, batch_size=batch)

    exact, on_cpu = None, judge is None
    if not on_cpu:
        exact = judge.encode(texts[: batches[0]], batch_size=batches[0])
        ours(texts)
    batches = sorted({min(batch, len(texts)) for batch in batches})
    is_slow = on_cpu and batches == [1]
    theirs = at_batch(encode, 1) if is_slow else at_best_batch("the peer", encode, texts, batches, 1 + on_cpu)
    rounds: list[list[tuple[float, Any]]] = []
    start = time.perf_counter()
    while not rounds or len(rounds) < MOST_ROUNDS and time.perf_counter() - start < CASE_SECONDS:
        rounds.append([side(texts) for side in (ours, theirs)])
    wanted = rounds[0][1][1] if exact is None else exact
    rates = [len(texts) / statistics.median(results[side][0] for results in rounds) for side in (0, 1)]
    return [*rates, least_cosine(rounds[0][0][1][: len(wanted)], wanted)]


def main() -> None:
    import torch
    from sentence_transformers import SentenceTransformer

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("binary")
    parser.add_argument("device", help="cpu, or a GPU as Surefoot names it; the peer's is then CUDA")
    parser.add_argument(
        "--sources", type=Path, help="a folder with each model's JSON files, in place of the Hub"
    )
    parser.add_argument("--models", nargs="+", choices=list(MODELS), default=list(MODELS))
    parser.add_argument("--threads", type=int, help="for both sides")
    parser.add_argument("--layers", type=int, help="fewer than the published ones, to try it out")
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies the number of texts")
    parser.add_argument("--output", type=Path, help="adds the rows of docs/benchmarks.md to this file")
    args = parser.parse_args()

    on_cpu = args.device == "cpu"
    torch.set_num_threads(args.threads or torch.get_num_threads())
    threads = torch.get_num_threads()
    hardware = f"CPU, {threads} threads" if on_cpu else f"{torch.cuda.get_device_name()}, {args.device}"
    tokens = args.scale * ROUND_TOKENS[not on_cpu]
    words = str(args.sources / "MPNet") if args.sources else MODELS["MPNet"]
    short, rows = corpus(words, max(200, round(tokens / SHORT_TOKENS))), []

    def load(folder: str, dtype: Any) -> Any:
        """Converting a loaded model would round rope's frequencies too."""
        return SentenceTransformer(folder, device="cpu" if on_cpu else "cuda", model_kwargs={"dtype": dtype})

    with tempfile.TemporaryDirectory() as scratch:
        for name in args.models:
            folder = str(make(name, args.sources, Path(scratch), args.layers, on_cpu))
            peer = load(folder, torch.float32 if on_cpu else torch.float16)
            judge = None if on_cpu else load(folder, torch.float32)
            longest = peer.max_seq_length
            cases = [
                ("Short", SHORT_TOKENS, short[: round(tokens / SHORT_TOKENS)]),
                (f"{longest:,} tokens", longest, long_texts(peer, short, max(1, round(tokens / longest)))),
            ]
            command = [args.binary, "serve", folder, "--device", args.device, "--threads", str(threads)]
            with served(command) as ours:
                for case, length, texts in cases:
                    batches = [max(1, batch // length) for batch in BATCH_TOKENS[not on_cpu]]
                    own, other, cosine = compare(ours, peer, judge, texts, batches)
                    rates = " | ".join(f"{rate:,.{0 if rate >= 100 else 2}f}" for rate in (own, other))
                    rows.append(
                        f"| {hardware} | {name} | {case} | {rates} | {own / other:.2f} | {cosine:.6f} |"
                    )
                    print(rows[-1], flush=True)
    print(HEADER, *rows, sep="\n")
    if args.output:
        with args.output.open("a") as file:
            print(*rows, sep="\n", file=file)


if __name__ == "__main__":
    main()

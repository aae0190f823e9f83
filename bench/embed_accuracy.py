#!/usr/bin/env python3
"""Check `surefoot embed` and `surefoot rerank` against sentence-transformers in float32, on real models.

embed_accuracy.py target/release/surefoot cpu vulkan:0
"""

import argparse
import itertools
import json
import subprocess
from typing import Any

import numpy as np
from embed import MODEL, least_cosine

EMBEDDERS = [
    MODEL,
    "intfloat/e5-small-v2",
    "sentence-transformers/all-mpnet-base-v2",
    "answerdotai/ModernBERT-base",
    "distilbert/distilbert-base-uncased",
]
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
LEAST_COSINE = 0.9999
MOST_LOGIT_ERROR = 0.02

QUERY = "How many people live in Berlin?"
TEXTS = [
    "",
    "  ",
    "Berlin had 3,520,031 registered inhabitants in an area of 891.82 square kilometres.",
    "BERLIN IS WELL KNOWN FOR ITS MUSEUMS!",
    "Население Берлина составляет около четырёх миллионов человек.",
    "柏林有多少人口？ ベルリンの人口 베를린",
    "كم عدد سكان برلين؟ बर्लिन ΟΔΟΣ",
    "naïve café,\ttabs\nand lines 🦀 [SEP] \u200b",
    " ".join(f"In year {year} the city grew by {year * 37 % 1000} people." for year in range(1900, 2000)),
]
# Past ModernBERT's 8,192 tokens.
LONGEST = " ".join(
    f"Route {number} has {number * 53 % 97} stops, and ends at gate {number % 7}." for number in range(700)
)


def run(binary: str, device: str, command: str, *arguments: str) -> Any:
    words = [binary, command, "--json", "--device", device, *arguments]
    done = subprocess.run(words, capture_output=True, text=True, check=False)
    if done.returncode:
        raise SystemExit(done.stderr)
    return json.loads(done.stdout)


def main() -> None:
    from sentence_transformers import CrossEncoder, SentenceTransformer

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("binary")
    parser.add_argument("devices", nargs="+")
    parser.add_argument("--embedders", nargs="+", default=EMBEDDERS)
    parser.add_argument("--rerankers", nargs="*", default=[RERANKER])
    args = parser.parse_args()

    passed = True
    for model in args.embedders:
        wanted = SentenceTransformer(model, device="cpu").float().encode([*TEXTS, LONGEST], batch_size=1)
        for device in args.devices:
            batched = run(args.binary, device, "embed", model, *TEXTS, LONGEST)["embeddings"]
            alone = [run(args.binary, device, "embed", model, text)["embeddings"][0] for text in TEXTS]
            cosines = [least_cosine(vectors, wanted[: len(vectors)]) for vectors in (batched, alone)]
            print(f"{model} on {device}: least cosine {cosines[0]:.8f} batched, {cosines[1]:.8f} alone")
            passed &= all(cosine >= LEAST_COSINE for cosine in cosines)

    pairs = [(QUERY, text) for text in TEXTS]
    for model, device in itertools.product(args.rerankers, args.devices):
        logits = CrossEncoder(model, device="cpu").predict(pairs, activation_fn=lambda logit: logit)
        results = run(args.binary, device, "rerank", model, QUERY, *TEXTS)["results"]
        error = np.max([abs(result["logit"] - logits[result["index"]]) for result in results])
        print(f"{model} on {device}: largest error of a logit {error:.6f}")
        passed &= len(results) == len(TEXTS) and error <= MOST_LOGIT_ERROR
    if not passed:
        raise SystemExit(f"The bounds are {LEAST_COSINE} and {MOST_LOGIT_ERROR}.")


if __name__ == "__main__":
    main()

#!/usr/bin/env python3
"""Compare `surefoot quantize` with llama-quantize, both files being run by llama.cpp.

For each kind it prints the sizes, the perplexities, and the mean KL divergences from the unquantized
model, and exits with 1 if Surefoot's file is larger or its perplexity more than 1% higher.

    python llama.cpp/convert_hf_to_gguf.py FOLDER --outtype bf16 --outfile theirs.gguf
    quantizers.py FOLDER theirs.gguf --output DIR

Needs numpy, llama-cpp-python and llama-quantize. The default text is Python's language reference.
"""

import argparse
import json
import math
import subprocess
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
from judge import Floats, llama_cpp_logits, log_softmax

KINDS = ["f16", "bf16", "q8_0", "q6_k", "q5_k_m", "q4_k_m", "q4_0"]
CHUNK_TOKENS = 256
ALLOWED_RISE = 0.01


def predictions(path: Path, chunks: list[list[int]]) -> list[Floats]:
    """Log-probabilities for every token of each chunk but its first."""
    return [log_softmax(logits[:-1]) for logits in llama_cpp_logits(path, chunks)]


def score(found: list[Floats], original: list[Floats], chunks: list[list[int]]) -> tuple[Floats, float]:
    """Each token's loss, and the mean KL divergence."""
    losses = [-rows[np.arange(len(rows)), chunk[1:]] for rows, chunk in zip(found, chunks, strict=True)]
    divergences = [(np.exp(p) * (p - q)).sum(-1).mean() for p, q in zip(original, found, strict=True)]
    return np.concatenate(losses).astype(np.float64), float(np.mean(divergences))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", help="the safetensors model: a folder or a Hugging Face id")
    parser.add_argument("converted", type=Path, help="the same model from llama.cpp's converter")
    parser.add_argument("--output", type=Path, required=True, help="a folder for the quantized files")
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=KINDS)
    parser.add_argument("--text", type=Path)
    parser.add_argument(
        "--chunks", type=int, default=16, help=f"of {CHUNK_TOKENS} tokens, spread over the text"
    )
    parser.add_argument("--surefoot", default="target/release/surefoot", help="the binary")
    parser.add_argument("--llama-quantize", default="llama-quantize", help="the binary")
    args = parser.parse_args()

    def run(*command: object, text: str = "") -> bytes:
        done = subprocess.run([str(word) for word in command], input=text.encode(), capture_output=True)
        if done.returncode:
            raise SystemExit(done.stderr.decode())
        return done.stdout

    text = args.text.read_text(encoding="utf-8-sig") if args.text else "".join(topics.values())
    tokens, from_gguf = (
        json.loads(run(args.surefoot, "tokenize", model, "--no-special", "--json", text=text))["tokens"]
        for model in (args.model, args.converted)
    )
    if tokens != from_gguf:
        raise SystemExit("The GGUF file's tokenizer gives other ids than tokenizer.json.")
    stride = len(tokens) // args.chunks
    if stride < CHUNK_TOKENS:
        raise SystemExit(f"The text has only {len(tokens)} tokens: ask for fewer --chunks.")
    chunks = [tokens[number * stride :][:CHUNK_TOKENS] for number in range(args.chunks)]
    original = predictions(args.converted, chunks)
    print(f"Both tokenizers give the same {len(tokens)} ids.")
    print(f"Unquantized perplexity: {math.exp(score(original, original, chunks)[0].mean()):.3f}\n")
    print(
        "| Kind | Bytes | llama-quantize | Perplexity | llama-quantize | Difference | KL | llama-quantize |"
    )

    args.output.mkdir(exist_ok=True)
    failed = []
    for kind in args.kinds:
        ours, theirs = (args.output / f"{maker}-{kind}.gguf" for maker in ("surefoot", "llama"))
        run(args.surefoot, "quantize", args.model, "--to", kind, "--output", ours)
        run(args.llama_quantize, args.converted, theirs, kind)
        sizes = [path.stat().st_size for path in (ours, theirs)]
        losses, kl = zip(
            *(score(predictions(it, chunks), original, chunks) for it in (ours, theirs)), strict=True
        )
        gaps = losses[0] - losses[1]
        rise, error = math.expm1(gaps.mean()), gaps.std() / math.sqrt(len(gaps))
        cells = [kind, *(f"{size:,}" for size in sizes), *(f"{math.exp(it.mean()):.3f}" for it in losses)]
        cells += [f"{rise:+.2%} ± {error:.2%}", *(f"{it:.2g}" for it in kl)]
        print("|", " | ".join(cells), "|", flush=True)
        if sizes[0] > sizes[1] or not rise <= ALLOWED_RISE:
            failed.append(kind)
    if failed:
        raise SystemExit(f"Surefoot's file is larger or worse for {', '.join(failed)}.")


if __name__ == "__main__":
    main()

#!/usr/bin/env python3
"""Measure Surefoot and llama.cpp on the same files, and rewrite the table and chart in docs/.

The two take turns, each in a new process, and the median of the rounds counts. See bench/README.md.

    compare.py --threads 2
    compare.py --device cuda Llama-1B:F16 Qwen3.5-35B-A3B:Q4_K_M
    compare.py --threads 2 --layers 8 Qwen3.5-35B-A3B:Q4_K_M
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
from pathlib import Path
from typing import Any

import models
import report
from shapes import MODELS, RECIPES

BENCH = Path(__file__).resolve().parent
TARGET = BENCH.parent / "target"
CPU_MODELS = ["SmolLM2-135M:BF16", "SmolLM2-135M:Q8_0", "Qwen3-0.6B:Q4_K_M", "Llama-1B:Q4_K_M"]
CPU_MODELS += ["Qwen3.5-0.8B:Q4_K_M"]
GPU_MODELS = ["Qwen3-0.6B:Q4_K_M", "Llama-1B:F16", "Llama-1B:Q8_0", "Llama-1B:Q4_K_M", "Llama-8B:Q4_K_M"]
GPU_MODELS += ["Qwen3.5-0.8B:Q4_K_M", "Qwen3.5-4B:Q4_K_M"]


def output_of(command: list[str]) -> dict[str, Any]:
    """The JSON that a command prints."""
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    if result.returncode:
        raise SystemExit(f"{' '.join(command)} failed:\n{result.stderr}")
    return dict(json.loads(result.stdout))


def measure(args: argparse.Namespace, name: str, recipe: str) -> tuple[str, report.Row]:
    """The back end that ran, and the result."""
    path = models.stored(name, recipe, args.files, args.layers)
    flags = [str(path), "--device", args.device, "--threads", str(args.threads)]
    engines = [
        [str(args.surefoot), "bench", "--json", "--runs", "1"],
        [sys.executable, str(BENCH / "peer.py")],
    ]
    steps: list[list[str]] = [[]]
    if args.long:
        steps = [
            ["--prefill", str(args.long), "--decode", "0"],
            ["--prefill", "0", "--depth", str(args.long)],
        ]
    runs: list[list[dict[str, Any]]] = [[], []]
    for step in steps * args.rounds:
        for engine, results in zip(engines, runs, strict=True):
            results.append(output_of(engine + flags + step))
    rates = {
        prefix + test: f"{statistics.median(run[test] for run in results if run.get(test)):.1f}"
        for test in report.TESTS
        for prefix, results in zip(("", "peer_"), runs, strict=True)
    }
    device = runs[0][0]["device"]
    backend = device["id"].partition(":")[0]
    threads = f", {args.threads} threads" if backend == "cpu" else ""
    sizes = {"layers": args.layers, "tokens": args.long}
    return backend, report.Row(
        hardware=args.hardware or device["name"],
        route=f"{backend}, {device['kernels']}{threads}",
        model=f"{name} {recipe}",
        case=", ".join(f"{count:,} {unit}" for unit, count in sizes.items() if count),
        peer=runs[1][0]["peer"] + (f", {args.peer_build}" if args.peer_build else ""),
        method=f"taking turns, median of {args.rounds}",
        **rates,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "models", nargs="*", metavar="MODEL:FORMAT", help="default: the usual set for the device"
    )
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--long", type=int, metavar="N", help="a prompt of N tokens, and decoding after N")
    parser.add_argument("--layers", type=int, metavar="N", help="in place of each model's own number")
    parser.add_argument("--hardware", help="the name in the table, if the device's own says too little")
    parser.add_argument("--peer-build", metavar="WORDS", help="how llama.cpp was built, for the table")
    parser.add_argument("--surefoot", type=Path, default=TARGET / "release" / "surefoot", help="the binary")
    parser.add_argument("--files", type=Path, default=TARGET / "bench", help="where the model files are kept")
    args = parser.parse_args()
    wanted = [
        (models.named(name), recipe.upper())
        for model in args.models or (CPU_MODELS if args.device == "cpu" else GPU_MODELS)
        for name, _, recipe in [model.partition(":")]
    ]
    if any(name not in MODELS or recipe not in RECIPES for name, recipe in wanted):
        parser.error(f"the models are {', '.join(MODELS)}; the formats are {', '.join(RECIPES)}")
    if args.rounds < 1:
        parser.error("--rounds must be 1 or more")
    if not args.surefoot.is_file():
        parser.error(f"{args.surefoot} is missing: run `cargo build --release`")
    for name, recipe in wanted:
        backend, row = measure(args, name, recipe)
        report.merge(report.RESULTS / f"{backend}.csv", row)
        print(f"{row.label}: decode {row.decode} vs {row.peer_decode}", end=", ")
        print(f"prefill {row.prefill} vs {row.peer_prefill}", flush=True)
    report.write()


if __name__ == "__main__":
    main()

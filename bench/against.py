#!/usr/bin/env python3
"""Compare two Surefoot binaries: their logits bit for bit, and their speed.

They take turns (old, new, new, old, ...), each in a new process, so that a machine whose speed drifts
favours neither. The exit status is 1 if any logits differ, or the new binary is too slow.

    against.py old/surefoot target/release/surefoot Llama-1B:Q4_K_M model.gguf --devices cpu cuda
"""

import argparse
import statistics
import tempfile
from pathlib import Path

import models
import numpy as np
from compare import TARGET, output_of
from report import TESTS
from shapes import MODELS, RECIPES

# Back ends have other kernels for one token, a few and many: each as (tokens in all, tokens a step).
STEPS = [(8, 1), (24, 8), (160, 160)]


def same_logits(binaries: list[Path], flags: list[str], tokens: int, step: int) -> bool:
    ids = ",".join(str(at * 7919 % 256) for at in range(tokens))
    with tempfile.TemporaryDirectory() as folder:
        files = [f"{folder}/old.npy", f"{folder}/new.npy"]
        for binary, file in zip(binaries, files, strict=True):
            request = ["--tokens", ids, "--step", str(step), "--output", file]
            output_of([str(binary), "logits", "--json", *flags, *request])
        old, new = (np.load(file) for file in files)
    same: bool = old.shape == new.shape and old.tobytes() == new.tobytes()
    if not np.isfinite(new).all():
        same, verdict = False, "NOT FINITE"
    elif old.shape != new.shape:
        verdict = f"DIFFERENT SHAPES, {old.shape} and {new.shape}"
    else:
        verdict = "identical" if same else f"DIFFERENT, by up to {abs(old - new).max():.3g}"
    print(f"  logits of {tokens} tokens, {step} a step: {verdict}", flush=True)
    return same


def summary(rates: list[float]) -> str:
    """The median, and the range from slowest to fastest as a share of it."""
    median = statistics.median(rates)
    return f"{median:,.1f} (spread {(max(rates) - min(rates)) / median:.1%})"


def fast_enough(binaries: list[Path], flags: list[str], args: argparse.Namespace) -> bool:
    sizes = ["--prefill", str(args.prefill), "--decode", str(args.decode), "--runs", str(args.runs)]
    turns = [side for turn in range(args.rounds) for side in ((1, 0) if turn % 2 else (0, 1))]
    results = [(side, output_of([str(binaries[side]), "bench", "--json", *flags, *sizes])) for side in turns]
    routes = dict.fromkeys("{name}, {kernels}".format_map(result["device"]) for _, result in results)
    print(f"  on {' AND ON '.join(routes)}")
    passed = True
    for test in (test for test in TESTS if getattr(args, test)):
        old, new = ([result[test] for side, result in results if side == wanted] for wanted in (0, 1))
        ratio = statistics.median(new) / statistics.median(old)
        slow = ratio < 1 - args.within / 100
        line = f"  {test}: old {summary(old)}, new {summary(new)}, new/old {ratio:.3f}"
        print(line + (" SLOWER" if slow else ""), flush=True)
        passed &= not slow
    return passed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("old", type=Path)
    parser.add_argument("new", type=Path)
    parser.add_argument("models", nargs="+", help="MODEL:FORMAT of models.py, or whatever Surefoot opens")
    parser.add_argument("--devices", nargs="+", default=["cpu"])
    parser.add_argument("--threads", type=int)
    parser.add_argument("--only", choices=["logits", "speed"])
    parser.add_argument("--rounds", type=int, default=6, help="turns of each binary")
    parser.add_argument("--runs", type=int, default=3, help="timed runs in each turn")
    parser.add_argument("--prefill", type=int, default=512)
    parser.add_argument("--decode", type=int, default=128)
    parser.add_argument("--within", type=float, default=2, metavar="PERCENT", help="the loss that is allowed")
    parser.add_argument("--files", type=Path, default=TARGET / "bench", help="where the model files are kept")
    args = parser.parse_args()
    if args.rounds < 1:
        parser.error("--rounds must be 1 or more")
    binaries = [args.old.resolve(), args.new.resolve()]
    for binary in binaries:
        if not binary.is_file():
            parser.error(f"{binary} is missing")
    passed = []
    for model in args.models:
        name, _, recipe = model.partition(":")
        shaped = name in MODELS and recipe in RECIPES
        source = str(models.stored(name, recipe, args.files)) if shaped else model
        for device in args.devices:
            print(f"{model}, {device}", flush=True)
            flags = [source, "--device", device, *(["--threads", str(args.threads)] if args.threads else [])]
            if args.only != "speed":
                passed += [same_logits(binaries, flags, *case) for case in STEPS]
            if args.only != "logits":
                passed.append(fast_enough(binaries, flags, args))
    raise SystemExit(0 if all(passed) else 1)


if __name__ == "__main__":
    main()

#!/usr/bin/env python3
"""Time models that are split under a memory limit, and check what they take. For Linux and NVIDIA cards.

    split.py model.gguf --device cuda:0+cpu --limit cuda:0=12GB

Speeds come from `surefoot bench`. With --memory, a `run` of a long prompt is watched instead: the card
through nvidia-smi, beside what `surefoot fit` said, and the host through its peak resident size. For that
the model needs a tokenizer. Other flags are passed on.
"""

import argparse
import json
import os
import subprocess
import tempfile
import time
from pathlib import Path
from typing import Any

MIB = 1 << 20
PROMPT = "The river rises in the hills, and runs for 240 kilometres. " * 320


def document(command: list[str]) -> dict[str, Any]:
    done = subprocess.run([*command, "--json"], capture_output=True, text=True, check=False)
    if done.returncode:
        raise SystemExit(done.stderr)
    result: dict[str, Any] = json.loads(done.stdout)
    return result


def card_bytes() -> int:
    query = ["nvidia-smi", "--id=0", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
    return MIB * int(subprocess.check_output(query, text=True))


def speeds(binary: str, model: list[str], prefill: int, decode: int) -> None:
    result = document([binary, "bench", *model, "--prefill", str(prefill), "--decode", str(decode)])
    for share in result["placement"]:
        print(f"  {share['id']}, {share['memory'] / 1e9:.2f} GB: {share['holds']}")
    figures = [
        f"{name} {result[name]:.{digits}f}"
        for name, digits in [("decode", 1), ("prefill", 0)]
        if result[name]
    ]
    hits = [f"hit rate {result['hit_rate']:.1%}"] if result["hit_rate"] is not None else []
    print("  " + ", ".join(figures + hits))


def memory(binary: str, model: list[str], file_bytes: int) -> None:
    shares = document([binary, "fit", *model])["placement"]
    predicted, idle, peak = sum(it["memory"] for it in shares if it["id"] != "cpu"), card_bytes(), 0
    with tempfile.TemporaryFile("w+") as log:
        command = [binary, "run", *model, "--raw", "--temperature", "1", "--max-tokens", "48", PROMPT]
        process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL, stderr=log)
        while not (ended := os.wait4(process.pid, os.WNOHANG))[0]:
            peak = max(peak, card_bytes() - idle)
            time.sleep(0.05)
        log.seek(0)
        if ended[1]:
            raise SystemExit(log.read())
        print("  " + log.read().splitlines()[-1])
    resident = 1024 * ended[2].ru_maxrss
    print(f"  card: {peak / 1e9:.3f} GB, by fit {predicted / 1e9:.3f} GB ({predicted / peak - 1:+.1%})")
    print(f"  host: {resident / 1e9:.2f} GB, {resident / file_bytes:.2f} times the file")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("--binary", default="target/release/surefoot")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--limit", action="append", default=[], metavar="ID=SIZE")
    parser.add_argument("--memory", action="store_true", help="measure memory in place of speed")
    parser.add_argument("--prefill", type=int, default=4096, metavar="N")
    parser.add_argument("--decode", type=int, default=128, metavar="N")
    args, others = parser.parse_known_args()
    limits = [word for limit in args.limit for word in ("--memory-limit", limit)]
    flags = [str(args.model), "--device", args.device, *limits, *others]
    print(" ".join([args.model.stem, args.device, *args.limit, *others]))
    if args.memory:
        memory(args.binary, flags, args.model.stat().st_size)
    else:
        speeds(args.binary, flags, args.prefill, args.decode)

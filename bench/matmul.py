#!/usr/bin/env python3
"""Time square matrix products of tensors beside NumPy on the CPU, or beside PyTorch on CUDA.

Both sides multiply normal random values and allocate each result. They take turns, and the median counts.

    cargo build --release -p surefoot --example time_matmul
    matmul.py                  # F32, 1,024
    matmul.py --device cuda    # BF16, 4,096
"""

import argparse
import statistics
import subprocess
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

TIMER = Path(__file__).resolve().parents[1] / "target/release/examples/time_matmul"
PRODUCTS, ROUNDS = 20, 9
# Long enough for the other side's threads to stop spinning.
PAUSE_SECONDS = 0.2


def peer(device: str, side: int) -> tuple[str, Callable[[], object], Callable[[], object]]:
    """Its name, one product, and the wait for all of them."""
    if device == "cpu":
        a, b = np.random.default_rng(0).standard_normal((2, side, side), np.float32)
        return f"NumPy {np.__version__}", lambda: a @ b, lambda: None
    import torch

    x, y = torch.randn(2, side, side, device="cuda", dtype=torch.bfloat16)
    return f"PyTorch {torch.__version__}", lambda: x @ y, torch.cuda.synchronize


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--timer", type=Path, default=TIMER, help="the time_matmul example")
    args = parser.parse_args()
    dtype, side = ("f32", 1024) if args.device == "cpu" else ("bf16", 4096)
    command = [args.timer, args.device, dtype, str(side), str(PRODUCTS)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as timer:
        assert timer.stdin and timer.stdout
        name, multiply, wait = peer(args.device, side)
        seconds: dict[str, list[float]] = {"Surefoot": [], name: []}
        for _ in range(1 + ROUNDS):
            timer.stdin.write(b"\n")
            seconds["Surefoot"].append(float(timer.stdout.readline()))
            time.sleep(PAUSE_SECONDS)
            start = time.perf_counter()
            for _ in range(PRODUCTS):
                multiply()
            wait()
            seconds[name].append(time.perf_counter() - start)
            time.sleep(PAUSE_SECONDS)
    for who, times in seconds.items():
        print(f"{who}: {2 * side**3 * PRODUCTS / statistics.median(times[1:]) / 1e9:,.0f} GFLOP/s")


if __name__ == "__main__":
    main()

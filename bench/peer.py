#!/usr/bin/env python3
"""Time llama.cpp once, on what `surefoot bench` times, and print the rates as JSON.

It calls the library in the llama-cpp-python package directly, with llama.cpp's default settings.
Logits are computed for the last token of each step, but no token is sampled from them. Each position
is fed a token of its own, so that a model with experts reaches them as varied text does.
"""

import argparse
import itertools
import json
import time
from collections.abc import Sequence

import llama_cpp

# Enough to start the threads, and to touch nearly every expert's weights.
WARM_UP_TOKENS = 160


@llama_cpp.llama_log_callback  # type: ignore[untyped-decorator]
def discard_log(level: int, text: bytes, data: object) -> None:
    """Keeps llama.cpp's log off the terminal."""


class Session:
    """A model, and one sequence of up to `length` tokens."""

    def __init__(self, path: str, length: int, threads: int, on_gpu: bool) -> None:
        llama_cpp.llama_log_set(discard_log, None)
        llama_cpp.llama_backend_init()
        if on_gpu and not llama_cpp.llama_supports_gpu_offload():
            raise SystemExit("llama-cpp-python was built without a GPU back end: see bench/README.md.")
        loading, running = llama_cpp.llama_model_default_params(), llama_cpp.llama_context_default_params()
        loading.n_gpu_layers = -1 if on_gpu else 0
        running.n_ctx = running.n_batch = length
        running.n_threads = running.n_threads_batch = threads
        running.op_offload = on_gpu
        model = llama_cpp.llama_model_load_from_file(path.encode(), loading)
        self.context = model and llama_cpp.llama_init_from_model(model, running)
        if not self.context:
            raise SystemExit(f"llama.cpp did not open {path}.")
        vocabulary = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(model))
        self.tokens = [at * 7919 % vocabulary for at in range(length)]

    def seconds(self, position: int, steps: Sequence[int]) -> float:
        """Appends that many tokens in each step, and waits for each step's logits."""
        bounds = itertools.pairwise(itertools.accumulate(steps, initial=position))
        batches = [(llama_cpp.llama_token * (end - first))(*self.tokens[first:end]) for first, end in bounds]
        start = time.perf_counter()
        for ids in batches:
            if status := llama_cpp.llama_decode(self.context, llama_cpp.llama_batch_get_one(ids, len(ids))):
                raise SystemExit(f"llama_decode returned {status}.")
            llama_cpp.llama_synchronize(self.context)
        return time.perf_counter() - start

    def rate(self, depth: int, steps: Sequence[int]) -> float:
        """Tokens a second of `steps`, in a new sequence that has `depth` tokens already."""
        llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(self.context), False)
        self.seconds(0, [depth] if depth else [])
        return sum(steps) / self.seconds(depth, steps)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", help="a GGUF file")
    parser.add_argument("--device", default="cpu", help="anything but cpu puts every layer on the GPU")
    parser.add_argument("--threads", type=int, required=True)
    parser.add_argument("--prefill", type=int, default=512)
    parser.add_argument("--decode", type=int, default=128)
    parser.add_argument("--depth", type=int, default=0)
    args = parser.parse_args()
    on_gpu = args.device != "cpu"
    length = args.depth + max(args.prefill, args.decode, 2 * WARM_UP_TOKENS)
    session = Session(args.model, length, args.threads, on_gpu)
    rates: dict[str, object] = {"peer": f"llama.cpp (llama-cpp-python {llama_cpp.__version__})"}
    for test, steps in {"prefill": [args.prefill], "decode": [1] * args.decode}.items():
        if sum(steps):
            # A GPU builds kernels and graphs for each size of step, so it rehearses the whole test.
            session.rate(*((args.depth, steps) if on_gpu else (0, [WARM_UP_TOKENS, 1, 1])))
            rates[test] = session.rate(args.depth, steps)
    print(json.dumps(rates))


if __name__ == "__main__":
    main()

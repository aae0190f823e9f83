#!/usr/bin/env python3
"""Measure how `surefoot serve` keeps long prompts, and how it shares its time with them.

It starts and stops the servers itself. Needs only the standard library. What follows `--` is given to each.

    prompt_cache.py conversation model.gguf -- --device cuda --chat-template qwen3.5.jinja
"""

import argparse
import contextlib
import itertools
import json
import random
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import threading
import time
import urllib.error
import urllib.request
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from serve import Json, words

OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))
# The words of a user's turn and of the assistant's. Each is one token in the usual vocabularies.
QUESTION_WORDS, ANSWER_WORDS = 40, 60


@dataclass(frozen=True)
class Api:
    """`body` takes the system prompt, the turns and a limit; `usage` gives cached and all prompt tokens."""

    path: str
    body: Callable[[str, list[Json], int], Json]
    usage: Callable[[Json], tuple[int, int]]


def with_system(system: str, turns: list[Json]) -> list[Json]:
    return [{"role": "system", "content": system}, *turns]


APIS = {
    "chat": Api(
        "/v1/chat/completions",
        lambda system, turns, most: {"messages": with_system(system, turns), "max_tokens": most},
        lambda it: (it["usage"]["prompt_tokens_details"]["cached_tokens"], it["usage"]["prompt_tokens"]),
    ),
    "responses": Api(
        "/v1/responses",
        lambda system, turns, most: {"instructions": system, "input": turns, "max_output_tokens": most},
        lambda it: (it["usage"]["input_tokens_details"]["cached_tokens"], it["usage"]["input_tokens"]),
    ),
    "messages": Api(
        "/v1/messages",
        lambda system, turns, most: {"system": system, "messages": turns, "max_tokens": most},
        lambda it: (cached := it["usage"]["cache_read_input_tokens"], cached + it["usage"]["input_tokens"]),
    ),
    "ollama": Api(
        "/api/chat",
        lambda system, turns, most: (
            {"messages": with_system(system, turns), "stream": False, "options": {"num_predict": most}}
        ),
        lambda it: (it["prompt_eval_cached_count"], it["prompt_eval_count"]),
    ),
}


@dataclass(frozen=True)
class Answer:
    seconds: float
    cached: int
    prompt: int

    def __str__(self) -> str:
        return f"{self.seconds:.3f} s ({self.cached} of {self.prompt} tokens cached)"


@dataclass(frozen=True)
class Server:
    address: str
    model: str
    # From the start of its process until it listened.
    seconds: float

    def post(self, path: str, body: Json) -> IO[bytes]:
        data, headers = (
            json.dumps(body | {"model": self.model}).encode(),
            {"Content-Type": "application/json"},
        )
        try:
            response: IO[bytes] = OPENER.open(urllib.request.Request(self.address + path, data, headers))
        except urllib.error.HTTPError as error:
            sys.exit(f"{path} answered {error.read().decode()}")
        return response

    def ask(self, api: Api, system: str, turns: list[Json], most: int = 1) -> Answer:
        """With one token, its time is that to the first."""
        start = time.perf_counter()
        usage = api.usage(json.load(self.post(api.path, api.body(system, turns, most))))
        return Answer(time.perf_counter() - start, *usage)

    def tokens(self, prompt: str, most: int) -> Iterator[float]:
        """When each token of a reply arrives."""
        body = {"prompt": prompt, "max_tokens": most, "ignore_eos": True, "stream": True, "logprobs": 0}
        with self.post("/v1/completions", body) as stream:
            yield from (time.perf_counter() for line in stream if b'"token_logprobs":[-' in line)


@contextlib.contextmanager
def serving(args: argparse.Namespace, *flags: str) -> Iterator[Server]:
    """The server is killed in the end, so it has no chance to write anything more."""
    start, command = (
        time.perf_counter(),
        [args.binary, "serve", args.model, "--port", "0", *flags, *args.flags],
    )
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            assert process.stderr
            said = ""
            while not (found := re.search(r"listening on (\S+)", said)):
                said += process.stderr.readline() or sys.exit(said)
            seconds = time.perf_counter() - start
            threading.Thread(target=sys.stderr.writelines, args=[process.stderr], daemon=True).start()
            yield Server(found[1], json.load(OPENER.open(found[1] + "/v1/models"))["data"][0]["id"], seconds)
        finally:
            process.kill()


def question(seed: float) -> Json:
    return {"role": "user", "content": words(QUESTION_WORDS, seed)}


def first_answer(
    args: argparse.Namespace, api: Api, system: str, turns: list[Json], kept: str | None
) -> Answer:
    """The median answer of new servers, each on a copy of the `kept` cache or on an empty one."""
    answers = []
    for _ in range(args.restarts):
        with tempfile.TemporaryDirectory(dir=args.folder) as folder:
            if kept:
                shutil.copytree(kept, folder, dirs_exist_ok=True)
            with serving(args, "--prompt-cache", folder) as server:
                answers.append(server.ask(api, system, turns))
    return sorted(answers, key=lambda answer: answer.seconds)[len(answers) // 2]


def conversation(args: argparse.Namespace) -> None:
    """Turns under a long system prompt, and the first token after a restart. Each API starts cold."""
    system = args.system.read_text(errors="ignore") if args.system else words(args.words, 0)
    for name in args.apis:
        api, turns = APIS[name], [question(1)]
        with tempfile.TemporaryDirectory(dir=args.folder) as folder:
            with serving(args, "--prompt-cache", folder) as server:
                first, later = server.ask(api, system, turns), list[Answer]()
                for turn in range(2, args.turns + 2):
                    # Random weights write no text that a template would repeat, so the answers are made up.
                    turns += [
                        {"role": "assistant", "content": words(ANSWER_WORDS, -turn - 0.5)},
                        question(turn),
                    ]
                    later += [server.ask(api, system, turns, 16)] if turn <= args.turns else []
                time.sleep(args.pause)
            size = sum(file.stat().st_size for file in Path(folder).rglob("*"))
            share = sum(it.cached for it in later) / sum(it.prompt for it in later)
            print(f"{name}: listening after {server.seconds:.2f} s; the first turn {first}")
            print(f"  {share:.1%} of the later turns' prompt tokens were cached; {size / 1e9:.2f} GB on disk")
            for what, asked in [("the next turn", turns), ("another conversation", [question(0.5)])]:
                cold, warm = (first_answer(args, api, system, asked, kept) for kept in (None, folder))
                gain = f"{cold.seconds / warm.seconds:.1f} times sooner"
                print(f"  {what}: cold {cold}, after a restart {warm}, {gain}", flush=True)


def tiers(args: argparse.Namespace) -> None:
    """Conversations that push each other off the device, whose cache holds only one of them."""
    room = str(args.words * 5 // 4)
    with tempfile.TemporaryDirectory(dir=args.folder) as folder:
        for name, flags in [("host", []), ("disk", ["--host-cache", "0", "--prompt-cache", folder])]:
            with serving(args, "--context", room, "--cache", room, *flags) as server:
                for seed in [1, 2, 1, 2, 1]:
                    answer = server.ask(APIS["chat"], words(args.words, seed), [question(random.random())])
                    print(f"{name}, conversation {seed}: {answer}", flush=True)
                    time.sleep(args.pause)


def stall(args: argparse.Namespace) -> None:
    """A reply runs, a long prompt comes, and then a short one."""
    with serving(args) as server, ThreadPoolExecutor() as threads:

        def first_token(length: int, seed: int, delay: float = 0) -> float:
            time.sleep(delay)
            start = time.perf_counter()
            return next(server.tokens(words(length, seed), 1)) - start

        alone = first_token(args.words, 1)
        running = server.tokens(words(20, 2), 4000)
        before = list(itertools.islice(running, 20))
        long, times = threads.submit(first_token, args.words, 3), [next(running)]
        short = threads.submit(first_token, 20, 4, alone / 4)
        times += itertools.takewhile(lambda _: not long.done(), running)
        gaps = [[b - a for a, b in itertools.pairwise(it)] for it in (before, times)]
        print(f"the long prompt: {alone:.2f} s alone, {long.result():.2f} s in company")
        print(f"the short prompt behind it: {short.result():.3f} s")
        print(f"the reply's tokens: {statistics.median(gaps[0]):.3f} s apart alone, and beside it", end=" ")
        print(f"{statistics.median(gaps[1]):.3f} s, or {max(gaps[1]):.3f} s at most")


def crowd(args: argparse.Namespace) -> None:
    """Clients that each send one new prompt after another, all of one length."""
    with serving(args) as server, ThreadPoolExecutor(args.clients) as threads:

        def ask(seed: int) -> Any:
            body = {"prompt": words(args.words, seed), "max_tokens": 64, "ignore_eos": True}
            return json.load(server.post("/v1/completions", body))["usage"]["total_tokens"]

        for run in range(3):
            start, count = time.perf_counter(), args.clients * args.turns
            tokens = sum(threads.map(ask, range(run * count, (run + 1) * count)))
            print(f"{tokens / (time.perf_counter() - start):.0f} tokens/s", flush=True)


def main() -> None:
    measures = {it.__name__: it for it in [conversation, tiers, stall, crowd]}
    listed = "\n".join(f"{name}: {measure.__doc__}" for name, measure in measures.items())
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("measure", choices=measures, help=listed)
    parser.add_argument("model")
    parser.add_argument("flags", nargs="*", help="for the server")
    parser.add_argument("--binary", default="target/release/surefoot")
    parser.add_argument("--words", type=int, default=15_000, help="of the long prompt")
    parser.add_argument("--system", type=Path, help="a conversation's system prompt, in place of those words")
    parser.add_argument("--turns", type=int, default=20, help="of the conversation, or of each client")
    parser.add_argument("--restarts", type=int, default=3, help="for each time, of which the median is given")
    parser.add_argument("--apis", nargs="+", choices=APIS, default=list(APIS))
    parser.add_argument("--clients", type=int, default=16)
    parser.add_argument("--pause", type=float, default=2, help="seconds from a reply to what follows it")
    parser.add_argument("--folder", help="in which the prompt cache is made; by default the temporary one")
    args = parser.parse_intermixed_args()
    measures[args.measure](args)


if __name__ == "__main__":
    main()

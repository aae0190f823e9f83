#!/usr/bin/env python3
"""Measure a running `surefoot serve` as its clients see it. Needs only the standard library."""

import argparse
import asyncio
import contextlib
import json
import random
import re
import statistics
import sys
import time
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

Json = dict[str, Any]
WORDS = ["sky", "river", "stone", "green", "slow", "house", "night", "bird", "cold", "road", "and", "the"]


@dataclass(frozen=True)
class Server:
    """One that runs on this machine and offers one model that generates."""

    port: int

    async def exchange(self, path: str, body: Json | None = None, patience: float | None = None) -> bytes:
        """The body of the response, or what has come of it when `patience` runs out and the client goes."""
        reader, writer = await asyncio.open_connection("127.0.0.1", self.port)
        data = json.dumps(body).encode() if body else b""
        # HTTP/1.0 has no chunks to take apart.
        head = (
            f"{'POST' if body else 'GET'} {path} HTTP/1.0\r\nHost: localhost\r\nContent-Length: {len(data)}"
        )
        writer.write(f"{head}\r\n\r\n".encode() + data)
        received = bytearray()
        with contextlib.suppress(TimeoutError), contextlib.closing(writer):
            async with asyncio.timeout(patience):
                while more := await reader.read(1 << 16):
                    received += more
        if received and received[9:12] != b"200":
            sys.exit(f"{path} answered {received.decode()}")
        return bytes(received.partition(b"\r\n\r\n")[2])

    async def metric(self, name: str, label: str = "") -> int:
        text = (await self.exchange("/metrics")).decode()
        return sum(map(int, re.findall(rf"^surefoot_{name}\b.*{label}.* (\d+)$", text, re.MULTILINE)))


def events(body: bytes) -> list[Json]:
    """The whole events of a stream."""
    return [json.loads(event[6:]) for event in body.split(b"\n\n")[:-1] if event != b"data: [DONE]"]


def words(count: int, seed: float) -> str:
    return " ".join(random.Random(seed).choices(WORDS, k=count))


async def speed(server: Server, args: argparse.Namespace) -> None:
    """Each client streams one chat reply after another. The time includes prompts and connections."""

    async def client() -> int:
        tokens = 0
        for _ in range(args.requests):
            body = {
                "messages": [{"role": "user", "content": words(8, random.random())}],
                "max_tokens": args.tokens,
                "temperature": 1,
                "ignore_eos": True,
                "stream": True,
                "stream_options": {"include_usage": True},
            }
            stream = await server.exchange("/v1/chat/completions", body)
            tokens += events(stream[stream.rindex(b"data: {") :])[0]["usage"]["completion_tokens"]
        return tokens

    rates: dict[int, list[float]] = {clients: [] for clients in args.clients}
    for _ in range(args.runs):
        for clients, found in rates.items():
            start = time.perf_counter()
            tokens = sum(await asyncio.gather(*(client() for _ in range(clients))))
            found.append(tokens / (time.perf_counter() - start))
    for clients, found in rates.items():
        print(f"{clients:4} clients: {statistics.median(found):8.0f} tokens/s  {[round(it) for it in found]}")


async def prefix(server: Server, args: argparse.Namespace) -> None:
    """Asks two questions after one system message, and times the first token of each."""
    for _ in range(args.runs):
        system, seconds = {"role": "system", "content": words(args.words, random.random())}, []
        for question in ["Which word comes first?", "How many birds are there?"]:
            body = {"messages": [system, {"role": "user", "content": question}], "max_tokens": 1}
            start = time.perf_counter()
            usage = json.loads(await server.exchange("/v1/chat/completions", body))["usage"]
            seconds.append(time.perf_counter() - start)
        cached = (
            f"{usage['prompt_tokens_details']['cached_tokens']} of {usage['prompt_tokens']} tokens cached"
        )
        print(f"{seconds[0]:.3f} s, then {seconds[1]:.3f} s ({cached}): {seconds[0] / seconds[1]:.1f} times")


async def tools(server: Server, args: argparse.Namespace) -> None:
    """Times the decoding of requests with tools or a penalty, alone and beside a plain one."""
    # With this pattern random weights cannot end the call.
    note = {"properties": {"text": {"type": "string", "pattern": "^[A-Za-z ,.]*#~#~$"}}, "required": ["text"]}
    offered = [{"type": "function", "function": {"name": "note", "parameters": note}}]
    kinds: dict[str, Json] = {
        "plain": {},
        "tools offered": {"tools": offered},
        "within a call": {"tools": offered, "tool_choice": "required"},
        "penalty": {"presence_penalty": 0.5},
    }

    async def rate(extra: Json, seed: int) -> float:
        body = {"messages": [{"role": "user", "content": words(8, seed)}], "seed": seed, "temperature": 1}
        body |= {"max_tokens": args.tokens} | extra
        reply = json.loads(await server.exchange("/v1/chat/completions", body))
        if reply["usage"]["completion_tokens"] < args.tokens:
            sys.exit(f"a reply ended early: {reply}")
        return float(reply["timings"]["decode"])

    rates: dict[str, list[tuple[float, ...]]] = {name: [] for name in kinds}
    for run in range(args.runs):
        for name, extra in kinds.items():
            pair = await asyncio.gather(rate(extra, run), rate({}, run + 100))
            rates[name].append((await rate(extra, run), *pair))
    for name, found in rates.items():
        alone, beside, neighbour = map(statistics.median, zip(*found, strict=True))
        print(f"{name:14} {alone:.1f} tokens/s alone, {beside:.1f} beside a plain one at {neighbour:.1f}")


async def soak(server: Server, args: argparse.Namespace) -> None:
    """Waves of clients, a third of which hang up. Every reply must be the one that it gets alone."""
    dice, counts = random.Random(0), Counter[str]()
    extras: list[Json] = [{}, {"presence_penalty": 1}, {"logprobs": 1}, {"stop": "zq"}, {"temperature": 0}]
    bodies = [
        {"prompt": words(dice.randrange(1, 50), seed % 5) + words(2, seed), "seed": seed, "temperature": 1}
        | {"max_tokens": dice.randrange(1, 200)}
        | dice.choice(extras)
        for seed in range(100)
    ]
    alone = [json.loads(await server.exchange("/v1/completions", it))["choices"][0]["text"] for it in bodies]
    pages = await server.metric("cache_pages")

    async def client(hangs_up: bool) -> None:
        index, streams = dice.randrange(len(bodies)), dice.random() < 0.7
        patience = 10 ** dice.uniform(-4, -0.7) if hangs_up else None
        body = await server.exchange("/v1/completions", bodies[index] | {"stream": streams}, patience)
        if streams or not hangs_up:
            text = "".join(
                it["choices"][0]["text"] for it in (events(body) if streams else [json.loads(body)])
            )
            counts["wrong"] += text != (alone[index][: len(text)] if hangs_up else alone[index])
        counts["hung up" if hangs_up else "whole"] += 1

    start, memory = time.monotonic(), []
    while time.monotonic() - start < args.seconds:
        await asyncio.gather(*(client(number % 3 == 0) for number in range(64)))
        await asyncio.sleep(args.pause)
        memory.append(int(Path(f"/proc/{args.pid}/status").read_text().split("VmRSS:")[1].split()[0]) / 1024)
    leaked = pages - await server.metric("cache_pages", "free") - await server.metric("cache_pages", "cached")
    for name in [
        "generated_tokens_total",
        "cached_tokens_total",
        "abandoned_replies_total",
        "evictions_total",
    ]:
        counts[name] = await server.metric(name)
    fifths = [max(memory[len(memory) * at // 5 : len(memory) * (at + 1) // 5]) for at in range(5)]
    print(dict(counts), f"{leaked} of {pages} pages leaked", sep="\n")
    print("peak resident MiB in each fifth:", *(f"{size:.1f}" for size in fifths))
    if counts["wrong"] or leaked or await server.metric("queue_places") or fifths[-1] > 1.1 * fifths[1]:
        sys.exit("the soak failed")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--port", type=int, default=8080)
    commands = parser.add_subparsers(required=True)
    added = {it: commands.add_parser(it.__name__, help=it.__doc__) for it in [speed, prefix, tools, soak]}
    for measure, command in added.items():
        command.set_defaults(measure=measure)
    added[speed].add_argument("--clients", type=int, nargs="+", default=[1, 16])
    added[speed].add_argument("--requests", type=int, default=1, help="of each client in each run")
    added[speed].add_argument("--tokens", type=int, default=128)
    added[speed].add_argument("--runs", type=int, default=3)
    added[prefix].add_argument("--words", type=int, default=2000)
    added[prefix].add_argument("--runs", type=int, default=3)
    added[tools].add_argument("--tokens", type=int, default=256)
    added[tools].add_argument("--runs", type=int, default=3)
    added[soak].add_argument("--pid", type=int, required=True, help="the server's, for its memory")
    added[soak].add_argument("--seconds", type=float, default=600)
    added[soak].add_argument("--pause", type=float, default=1, help="seconds between waves")
    args = parser.parse_args()
    asyncio.run(args.measure(Server(args.port), args))


if __name__ == "__main__":
    main()

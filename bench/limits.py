#!/usr/bin/env python3
"""Measure the time and memory that the largest inputs take, with the program's memory capped. For Linux."""

import argparse
import contextlib
import http.client
import json
import os
import re
import resource
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

Json = dict[str, Any]
CHAT = "HuggingFaceTB/SmolLM2-135M-Instruct"
EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
CAP_BYTES = 2_000_000_000
RUNS = 5


@dataclass(frozen=True)
class Cost:
    outcome: str
    seconds: float
    megabytes: float


def start(binary: Path, *arguments: str | Path) -> "subprocess.Popen[str]":
    return subprocess.Popen(
        [binary, *arguments, "--device", "cpu"],
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_DATA, (CAP_BYTES, CAP_BYTES)),
    )


@dataclass(frozen=True)
class Server:
    process: Path
    port: int

    def megabytes(self, field: str) -> float:
        kilobytes = re.findall(rf"{field}:\s*(\d+)", (self.process / "status").read_text())[0]
        return int(kilobytes) * 1024 / 1e6

    def post(self, route: str, body: Json) -> Cost:
        """The memory is how far the server's peak rises over what it held before."""
        data = json.dumps(body).encode()
        (self.process / "clear_refs").write_text("5")
        before, began = self.megabytes("VmRSS"), time.perf_counter()
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port)) as connection:
            connection.request("POST", route, data, {"Content-Type": "application/json"})
            response = connection.getresponse()
            response.read()
        return Cost(str(response.status), time.perf_counter() - began, self.megabytes("VmHWM") - before)


@contextlib.contextmanager
def serving(binary: Path, model: str) -> Iterator[Server]:
    with start(binary, "serve", model, "--port", "0", "--context", "512", "--batch", "1") as process:
        try:
            ports = (re.findall(r"listening on \S+:(\d+)", line) for line in process.stderr or [])
            yield Server(Path(f"/proc/{process.pid}"), int(next(filter(None, ports))[0]))
        finally:
            process.kill()


def request(binary: Path, model: str, route: str, body: Json) -> Cost:
    """On a new server, whose allocator has no freed memory to hide the request's in."""
    with serving(binary, model) as server:
        return server.post(route, body)


def command(binary: Path, *arguments: str | Path) -> Cost:
    began, process = time.perf_counter(), start(binary, *arguments)
    _, status, usage = os.wait4(process.pid, 0)
    code = os.waitstatus_to_exitcode(status)
    return Cost(f"exit {code}", time.perf_counter() - began, usage.ru_maxrss * 1024 / 1e6)


def show(name: str, measure: Callable[[], Cost]) -> None:
    costs = [measure() for _ in range(RUNS)]
    outcomes = ", ".join(sorted({cost.outcome for cost in costs}))
    seconds, megabytes = statistics.median(c.seconds for c in costs), max(c.megabytes for c in costs)
    print(f"| {name} | {outcomes} | {seconds:.2f} | {megabytes:.0f} |", flush=True)


def requests() -> Iterator[tuple[str, str, str, Json]]:
    word, hello = "a" * 7_800_000, [{"role": "user", "content": "Hello"}]
    properties = {f"p{number}": {"type": "string"} for number in range(10_000)}
    schema = {"name": "many", "schema": {"type": "object", "properties": properties}}
    form = {"type": "json_schema", "json_schema": schema}
    chats = "/v1/chat/completions"
    yield "A chat with a word of 7.8 MB", CHAT, chats, {"messages": [{"role": "user", "content": word}]}
    yield "A completion of that word", CHAT, "/v1/completions", {"prompt": word}
    yield (
        "Embedding that word, with `truncate`",
        EMBEDDER,
        "/v1/embeddings",
        {"input": word, "truncate": True},
    )
    yield (
        "A schema with 10,000 optional properties",
        CHAT,
        chats,
        {"messages": hello, "response_format": form},
    )
    for name, query in [("2.5 kB", "word " * 500), ("7 MB", "word " * 1_400_000)]:
        body = {"query": query, "documents": ["A document."] * 20, "truncate": True}
        yield f"Ranking 20 documents by a query of {name}, with `truncate`", RERANKER, "/v1/rerank", body


def commands(folder: Path) -> Iterator[tuple[str, list[str | Path]]]:
    """Each input is written in pieces, since a child's peak memory is at least this process's."""
    path = folder / "texts.txt"
    for name, piece, count in [
        ("a line of 1.5 kB", "the sea ", 188),
        ("a line of 15 MB", "the sea ", 1_875_000),
        ("a word of 15 MB", "a" * 8, 1_875_000),
    ]:
        with path.open("w") as file:
            file.writelines(piece for _ in range(count))
        for suffix in ["npy", "jsonl", "parquet"]:
            arguments: list[str | Path] = [
                "embed",
                EMBEDDER,
                "--input",
                path,
                "--output",
                folder / f"a.{suffix}",
            ]
            yield f"`embed` of {name}, to .{suffix}", arguments
    pair = [{"role": "user", "content": "Who is there?"}, {"role": "assistant", "content": "The keeper."}]
    path = folder / "chats.jsonl"
    for turns in [8, 80, 800]:
        # The bad last row ends the command when it has read the others, all of which fit the context.
        path.write_text((json.dumps({"messages": pair * (turns // 2)}) + "\n") * 100 + '{"text": 1}')
        arguments = ["finetune", CHAT, "--data", path, "--output", folder / "adapter", "--context", "8192"]
        yield f"`finetune` reading 100 rows of {turns} turns", arguments


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--binary", type=Path, default=Path("target/release/surefoot"))
    binary = parser.parse_args().binary
    print("| Input | Outcome | Seconds | MB |\n|---|---|--:|--:|")
    with tempfile.TemporaryDirectory() as folder:
        for name, arguments in commands(Path(folder)):
            show(name, partial(command, binary, *arguments))
    for name, model, route, body in requests():
        show(name, partial(request, binary, model, route, body))


if __name__ == "__main__":
    main()

"""Starts the command in SUREFOOT_BINARY on a folder of tiny models."""

import contextlib
import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import openai
import pytest
import scripted

CRATES = Path(__file__).resolve().parents[3]
DECODERS = CRATES / "engine/tests/models/fixtures"
LIBRARY = CRATES / "surefoot/tests/library/fixtures"
KEY = "sk-test"


def install_random(folder, context=256):
    """A random Llama that has transformers' logits beside it, and a token for each character."""
    folder.mkdir()
    for file in [DECODERS / "llama_3/model.safetensors", *LIBRARY.glob("tokenizer*.json")]:
        shutil.copy(file, folder)
    config = json.loads((DECODERS / "llama_3/config.json").read_text())
    config |= {"eos_token_id": None, "max_position_embeddings": context}
    (folder / "config.json").write_text(json.dumps(config))


@contextlib.contextmanager
def serve(*arguments):
    """Gives the process and its address."""
    device = os.environ.get("SUREFOOT_TEST_DEVICES", "cpu").split(",")[0]
    command = [os.environ["SUREFOOT_BINARY"], "serve", "--device", device, "--threads", "1"]
    command += [] if "--port" in arguments else ["--port", "0"]
    with subprocess.Popen([*command, *arguments], stderr=subprocess.PIPE, text=True) as process:
        try:
            told = ""
            while not (found := re.search(r"listening on (http://\S+)", told)):
                line = process.stderr.readline()
                assert line, told
                told += line
            yield process, found[1]
        finally:
            process.kill()


def connect(address, key=KEY):
    """A client that also checks every reply against the types that OpenAI publishes."""
    return openai.OpenAI(
        base_url=f"{address}/v1", api_key=key, max_retries=0, _strict_response_validation=True
    )


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    install_random(folder / "random")
    scripted.write(folder / "tagged", scripted.TAGGED_TEMPLATE)
    scripted.write(folder / "bare", scripted.BARE_TEMPLATE)
    for name in ["bert_mean", "bert_rerank"]:
        shutil.copytree(LIBRARY / "embedding" / name, folder / "encoders" / name)
    return folder


@pytest.fixture(scope="session")
def address(models):
    with serve(models, "--api-key", KEY) as (_, address):
        yield address


@pytest.fixture(scope="session")
def agents_address(tmp_path_factory):
    """A server of the models that agents' APIs are tried on."""
    folder = tmp_path_factory.mktemp("agents")
    scripted.write(folder / "tagged", scripted.FULL_TEMPLATE)
    scripted.write(folder / "toolless", scripted.TOOLLESS_TEMPLATE)
    for name, call in [
        ("patch", ["patch", '{"input": "a\\"', "b\\", 'né"}']),
        ("namespaced", ["sky__weather", '{"city": "Oslo"}']),
        ("search", ["tool_search", '{"query": "rain"}']),
    ]:
        scripted.write(folder / name, scripted.FULL_TEMPLATE, scripted.calling(*call))
    with serve(folder, "--api-key", KEY) as (_, address):
        yield address


@pytest.fixture
def salt(request):
    """Gives a test a cache of its own."""
    return {"cache_salt": request.node.nodeid}


@pytest.fixture
def assert_was_prompt(agents_address, salt):
    """Checks that the test has had the prompt of this chat computed: all of it is then cached."""

    def check(tokens, messages, model="tagged", **parameters):
        chat = connect(agents_address).chat.completions
        usage = chat.create(model=model, messages=messages, max_tokens=1, extra_body=salt, **parameters).usage
        assert usage.prompt_tokens == tokens
        assert usage.prompt_tokens_details.cached_tokens >= (tokens - 1) // 64 * 64

    return check


@pytest.fixture(scope="session")
def client(address):
    return connect(address)

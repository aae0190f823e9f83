"""Tiny models, a stand-in driver, and fresh interpreters to use them in."""

import json
import os
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

CRATES = Path(__file__).resolve().parents[2]
MODELS = CRATES / "engine/tests/models/fixtures"
LIBRARY = CRATES / "surefoot/tests/library/fixtures"
ENCODERS = LIBRARY / "embedding"

# Ray reads this when it is imported, and otherwise swaps loopback for the machine's own address.
os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A decoder with a token for each character, and none that ends a reply."""
    folder = tmp_path_factory.mktemp("tiny")
    for file in [MODELS / "llama_3/model.safetensors", *LIBRARY.glob("tokenizer*.json")]:
        shutil.copy(file, folder)
    config = json.loads((MODELS / "llama_3/config.json").read_text())
    (folder / "config.json").write_text(
        json.dumps(config | {"eos_token_id": None, "max_position_embeddings": 32768})
    )
    return folder


@pytest.fixture(scope="session")
def driver(tmp_path_factory):
    """The variables under which the machine has two NVIDIA cards and no other GPU."""
    folder = tmp_path_factory.mktemp("driver")
    source = Path(__file__).with_name("libcuda.c")
    subprocess.run(["cc", "-shared", "-fPIC", source, "-o", folder / "libcuda.so.1"], check=True)
    return {"LD_LIBRARY_PATH": str(folder), "SUREFOOT_CACHE_DIR": ""}


def python(code, **variables):
    """Runs code in a new interpreter, and gives what it logged."""
    command = [sys.executable, "-c", "import surefoot, pytest\n" + textwrap.dedent(code)]
    done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    return done.stderr


def command(*words, **variables):
    program = Path(sys.executable).with_name("surefoot")
    return subprocess.run(
        [program, *words], env=os.environ | variables, capture_output=True, text=True, input=""
    )

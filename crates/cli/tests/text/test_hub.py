"""The command in SUREFOOT_BINARY beside huggingface_hub and transformers, on real models."""

import json
import os
import shutil
import subprocess

import pexpect
import pytest
from huggingface_hub import hf_hub_download, scan_cache_dir
from huggingface_hub.utils._shared_blobs import publish_blob_to_shared_store
from transformers import AutoTokenizer

CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = (
    "  Hello,  world!\tIt's 1234567 or 3.14.\r\n\n🦀 😶‍🌫️ Привет 你好 नमस्ते naïve cafe\u0301 <|endoftext|> end "
)


def start(cache, *arguments, offline=False):
    variables = os.environ | {"HF_HUB_CACHE": str(cache), "HF_HUB_OFFLINE": str(int(offline))}
    command = [os.environ["SUREFOOT_BINARY"], *arguments, "--json"]
    return subprocess.Popen(command, env=variables, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE)


def document(process):
    output, _ = process.communicate(timeout=600)
    assert process.returncode == 0
    return json.loads(output)


def test_python_uses_what_two_processes_download_at_once(tmp_path):
    question = "What is the capital of France?"
    arguments = ["run", CHAT_MODEL, question, "--device", "cpu", "--threads", "1", "--max-tokens", "12"]
    first, second = map(document, [start(tmp_path, *arguments) for _ in range(2)])
    assert "Paris" in first["text"] and first["tokens"] == second["tokens"]

    cache = scan_cache_dir(tmp_path)
    assert not cache.warnings and not list(tmp_path.rglob("*.incomplete"))
    assert [(repository.repo_id, list(repository.refs)) for repository in cache.repos] == [
        (CHAT_MODEL, ["main"])
    ]
    ours = os.stat(
        hf_hub_download(CHAT_MODEL, "model.safetensors", cache_dir=tmp_path, local_files_only=True)
    )
    theirs = os.stat(hf_hub_download(CHAT_MODEL, "model.safetensors", cache_dir=tmp_path))
    assert (theirs.st_ino, theirs.st_mtime_ns) == (ours.st_ino, ours.st_mtime_ns)
    tokenizer = AutoTokenizer.from_pretrained(CHAT_MODEL, cache_dir=tmp_path, local_files_only=True)
    prompt = tokenizer.apply_chat_template(
        [{"role": "user", "content": question}], add_generation_prompt=True
    )
    assert first["prompt_tokens"] == prompt["input_ids"]


@pytest.mark.parametrize(
    "model",
    [
        CHAT_MODEL,
        "openai-community/gpt2",
        "sentence-transformers/all-MiniLM-L6-v2",
        "FacebookAI/xlm-roberta-base",
    ],
)
def test_what_python_downloads_gives_its_ids_offline(tmp_path, model):
    tokenizer = AutoTokenizer.from_pretrained(model, cache_dir=tmp_path)
    assert document(start(tmp_path, "tokenize", model, TEXT, offline=True))["tokens"] == tokenizer.encode(
        TEXT
    )
    assert model in [entry["name"] for entry in document(start(tmp_path, "models"))["models"]]


def test_remove_asks_and_frees_pythons_shared_files_with_their_last_user(tmp_path):
    model = "sentence-transformers/all-MiniLM-L6-v2"
    assert document(start(tmp_path, "pull", model))["updated"]
    own, twin = tmp_path / f"models--{model.replace('/', '--')}", tmp_path / "models--someone--twin"
    shutil.copytree(own, twin, symlinks=True)
    weights = next(own.glob("snapshots/*/model.safetensors")).resolve()
    size = weights.stat().st_size
    for folder in [own, twin]:
        blob = str(folder / "blobs" / weights.name)
        assert publish_blob_to_shared_store(
            blob_path=blob, xet_hash="a" * 64, cache_dir=tmp_path, expected_size=size
        )
    assert size < document(start(tmp_path, "list"))["total_size"] < 1.1 * size

    variables = os.environ | {"HF_HUB_CACHE": str(tmp_path), "TERM": "xterm"}
    for answer, status in [("", 2), ("y", 0)]:
        terminal = pexpect.spawn(
            os.environ["SUREFOOT_BINARY"], ["remove", "twin"], env=variables, encoding="utf-8"
        )
        terminal.expect(r"Delete someone/twin and free \d+ kB\? \[y/N\]")
        terminal.send(answer + "\r")
        terminal.expect(pexpect.EOF)
        assert (terminal.wait(), twin.exists()) == (status, status != 0)
    assert not scan_cache_dir(tmp_path).warnings
    assert document(start(tmp_path, "embed", "all-minilm-l6-v2", "hi", "--device", "cpu", offline=True))
    assert document(start(tmp_path, "remove", model, "--yes"))["freed"] > size
    assert not [file for file in tmp_path.rglob("*") if file.is_file() and file.stat().st_size > 1000]

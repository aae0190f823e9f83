"""Published vocabularies and chat templates: those in LLAMA_CPP_MODELS, the folder `models` of llama.cpp."""

import contextlib
import hashlib
import json
import os
import re
import subprocess
import unicodedata
import urllib.request
from pathlib import Path

import gguf
import numpy as np
import pytest
from safetensors.numpy import save_file
from transformers import AutoTokenizer, Qwen3_5Tokenizer

MODELS = Path(os.environ["LLAMA_CPP_MODELS"])
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
QUESTION = "Is cafe\u0301 or नमस्ते the word?"
CONVERSATION = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Hello there."},
    {"role": "assistant", "content": "Hello!", "reasoning_content": "A greeting, so greet."},
    {"role": "user", "content": QUESTION},
]
WIDTH = 32
# A special token of each vocabulary. What stands between two is tokenized alone, so one run takes all texts.
SEPARATORS = {
    "bert-bge": "[CLS]",
    "command-r": "<BOS_TOKEN>",
    "deepseek-coder": "<｜begin▁of▁sentence｜>",
    "deepseek-llm": "<｜begin▁of▁sentence｜>",
    "falcon": "<|endoftext|>",
    "gemma-4": "<bos>",
    "gpt-2": "<|endoftext|>",
    "llama-bpe": "<|begin_of_text|>",
    "llama-spm": "<s>",
    "mpt": "<|endoftext|>",
    "phi-3": "<s>",
    "qwen2": "<|endoftext|>",
    "qwen35": "<|endoftext|>",
    "refact": "<|endoftext|>",
    "starcoder": "<|endoftext|>",
}


def surefoot(*arguments, text="", **variables):
    command = [os.environ["SUREFOOT_BINARY"], *map(str, arguments), "--json"]
    done = subprocess.run(command, input=text.encode(), capture_output=True, env=os.environ | variables)
    assert done.returncode == 0, done.stderr.decode()
    return json.loads(done.stdout)


def run(model, *flags, **variables):
    return surefoot("run", model, QUESTION, "--device", "cpu", "--max-tokens", 8, *flags, **variables)


@contextlib.contextmanager
def chat_server(model):
    """Gives a function that posts a request for a chat."""
    command = [os.environ["SUREFOOT_BINARY"], "serve", model, "--port", "0", "--device", "cpu"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            address = next(found for line in process.stderr if (found := re.search(r"http://\S+", line)))[0]
            [served] = json.load(urllib.request.urlopen(f"{address}/v1/models"))["data"]

            def post(**body):
                data = json.dumps({"model": served["id"], "temperature": 0, "max_tokens": 8} | body).encode()
                url, headers = f"{address}/v1/chat/completions", {"Content-Type": "application/json"}
                return json.load(urllib.request.urlopen(urllib.request.Request(url, data, headers)))

            yield post
        finally:
            process.kill()


def recorded(name):
    """The texts of llama.cpp's test of a vocabulary, with their ids."""
    texts, ids = ((MODELS / f"ggml-vocab-{name}.gguf.{end}").read_bytes().decode() for end in ("inp", "out"))
    texts = texts.removesuffix("\n__ggml_vocab_test__\n").split("\n__ggml_vocab_test__\n")
    return [(text, [*map(int, line.split())]) for text, line in zip(texts, ids.splitlines(), strict=True)]


def write_reciter(folder, tokenizer, script):
    """A Llama whose layer is all zeros, and which follows each token of the script with the next."""
    embedding, head = (np.zeros((len(tokenizer), WIDTH), np.float32) for _ in range(2))
    embedding[:, 0] = 1
    for place, (token, following) in enumerate(zip(script, script[1:], strict=False), 1):
        embedding[token], head[following, place] = np.eye(WIDTH)[place], 10
    tensors = {"model.embed_tokens.weight": embedding, "lm_head.weight": head}
    for norm in ["norm", "layers.0.input_layernorm", "layers.0.post_attention_layernorm"]:
        tensors[f"model.{norm}.weight"] = np.ones(WIDTH, np.float32)
    for matrix in [*(f"self_attn.{part}" for part in "qkvo"), "mlp.gate", "mlp.up", "mlp.down"]:
        tensors[f"model.layers.0.{matrix}_proj.weight"] = np.zeros((WIDTH, WIDTH), np.float32)
    config = {"model_type": "llama", "hidden_size": WIDTH, "intermediate_size": WIDTH, "eos_token_id": None}
    config |= {"num_attention_heads": 1, "num_hidden_layers": 1, "vocab_size": len(tokenizer)}
    tokenizer.save_pretrained(folder)
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config | {"max_position_embeddings": 2048}))


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    """A folder with Qwen 3.5's tokenizer class and template, whose model thinks "Hmm" and answers "Yes"."""
    fields = gguf.GGUFReader(MODELS / "ggml-vocab-qwen35.gguf").fields
    tokens, merges = (fields[f"tokenizer.ggml.{key}"].contents() for key in ("tokens", "merges"))
    vocabulary = {text: token for token, text in enumerate(tokens[: tokens.index("<|endoftext|>")])}
    merges = [tuple(merge.split(" ")) for merge in merges]
    tokenizer = Qwen3_5Tokenizer(vocab=vocabulary, merges=merges, eos_token="<|im_end|>")
    tokenizer.add_tokens(["<|im_start|>"], special_tokens=True)
    tokenizer.add_tokens(["<think>", "</think>", "<tool_call>", "</tool_call>"])
    tokenizer.chat_template = (MODELS / "templates/Qwen3.5-4B.jinja").read_text(encoding="utf-8")
    folder = tmp_path_factory.mktemp("qwen")
    write_reciter(folder, tokenizer, tokenizer.encode("\nHmm</think>\n\nYes<|im_end|>"))
    sampling = {"do_sample": True, "temperature": 0.6, "top_k": 20, "top_p": 0.95}
    (folder / "generation_config.json").write_text(json.dumps(sampling))
    surefoot("quantize", folder, "--to", "f16", "--output", folder.parent / "qwen.gguf")
    return folder, tokenizer


def test_every_vocabulary_that_llama_cpp_tests_is_listed() -> None:
    assert sorted(it.name for it in MODELS.glob("*.out")) == [
        f"ggml-vocab-{it}.gguf.out" for it in SEPARATORS
    ]


@pytest.mark.parametrize("name", SEPARATORS)
def test_llama_cpps_vocabularies_give_its_ids(name: str) -> None:
    cases = recorded(name)
    if name == "qwen35":
        # Three of its texts were recorded without the NFC that tokenizer.json has. The next test has them.
        cases = [(text, ids) for text, ids in cases if unicodedata.is_normalized("NFC", text)]
        assert len(cases) == len(recorded(name)) - 3
    joined = "".join(SEPARATORS[name] + text for text, _ in cases)
    found = surefoot("tokenize", MODELS / f"ggml-vocab-{name}.gguf", "--no-special", text=joined)["tokens"]
    starts = [at for at, token in enumerate(found) if token == found[0]]
    parts = [found[start + 1 : end] for start, end in zip(starts, [*starts[1:], None], strict=True)]
    assert len(cases) > 40
    assert [(text, ids) for (text, _), ids in zip(cases, parts, strict=True)] == cases


def test_qwen35_composes_text_as_transformers_does_from_every_kind_of_file(qwen):
    folder, tokenizer = qwen
    exported = folder.parent / "qwen.gguf"
    text = "\n".join(text for text, _ in recorded("qwen35"))
    assert not unicodedata.is_normalized("NFC", text)
    for model in [folder, exported, MODELS / "ggml-vocab-qwen35.gguf"]:
        assert surefoot("tokenize", model, text=text)["tokens"] == tokenizer.encode(text), model
    assert b"tokenizer.ggml.pre\x08\0\0\0\x06\0\0\0\0\0\0\0qwen35" in exported.read_bytes()


@pytest.mark.parametrize("think", [None, True, False])
def test_qwen35_thinks_unless_it_is_told_not_to(qwen, think):
    folder, tokenizer = qwen
    flags = [] if think is None else ["--think", "on" if think else "off"]
    switch = {} if think is None else {"enable_thinking": think}
    prompt = tokenizer.apply_chat_template(CONVERSATION[::3], add_generation_prompt=True, **switch)
    for model in [folder, folder.parent / "qwen.gguf"]:
        reply = run(model, "--system", CONVERSATION[0]["content"], *flags)
        assert reply["prompt_tokens"] == prompt["input_ids"]
        assert [reply["reasoning"], reply["answer"]] == [None if think is False else "Hmm", "Yes"]
        assert reply["finish_reason"] == "stop"
        sampling = [reply["sampling"][key] for key in ("temperature", "top_k", "top_p")]
        assert sampling == pytest.approx([0.6, 20, 0.95])


def test_qwen35_drops_earlier_thinking(qwen):
    folder, tokenizer = qwen
    prompt = tokenizer.apply_chat_template(CONVERSATION, add_generation_prompt=True)
    with chat_server(folder) as post:
        reply = post(messages=CONVERSATION)
        assert reply["usage"]["prompt_tokens"] == len(prompt["input_ids"])
        message = reply["choices"][0]["message"]
        assert [message["reasoning_content"], message["content"]] == ["Hmm", "Yes"]


def test_a_real_model_whose_template_has_no_tools_calls_one_and_reads_its_result() -> None:
    city = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
    function = {"name": "weather", "description": "Gives the temperature in a city.", "parameters": city}
    request = {"tools": [{"type": "function", "function": function}], "max_tokens": 60}
    messages = [{"role": "user", "content": "What is the temperature in Oslo?"}]
    with chat_server("HuggingFaceTB/SmolLM2-135M-Instruct") as post:
        reply = post(messages=messages, tool_choice="required", parallel_tool_calls=False, **request)
        message = reply["choices"][0]["message"]
        [call] = message["tool_calls"]
        assert json.loads(call["function"]["arguments"])["city"] == "Oslo"
        messages += [message, {"role": "tool", "tool_call_id": call["id"], "content": "It is 17 degrees."}]
        assert "17" in post(messages=messages, **request)["choices"][0]["message"]["content"]


def test_a_model_that_ollama_renders_by_name_chats_by_its_files_template_and_its_modelfiles_sampling(
    qwen, tmp_path
):
    def layer(media_type, contents):
        digest = hashlib.sha256(contents).hexdigest()
        (tmp_path / "blobs").mkdir(exist_ok=True)
        (tmp_path / f"blobs/sha256-{digest}").write_bytes(contents)
        return {"mediaType": media_type, "digest": f"sha256:{digest}"}

    folder, tokenizer = qwen
    config = layer("application/vnd.docker.container.image.v1+json", b'{"renderer": "qwen3.5"}')
    model = layer("application/vnd.ollama.image.model", (folder.parent / "qwen.gguf").read_bytes())
    parameters = layer("application/vnd.ollama.image.params", b'{"temperature": 0.25, "top_k": 3}')
    manifest = tmp_path / "manifests/registry.ollama.ai/library/qwen3.5/latest"
    manifest.parent.mkdir(parents=True)
    manifest.write_text(json.dumps({"config": config, "layers": [model, parameters]}))
    reply = run("ollama:qwen3.5", OLLAMA_MODELS=str(tmp_path))
    prompt = tokenizer.apply_chat_template(CONVERSATION[3:], add_generation_prompt=True)
    assert [reply["prompt_tokens"], reply["answer"]] == [prompt["input_ids"], "Yes"]
    assert [reply["sampling"][key] for key in ("temperature", "top_k", "top_p")] == [0.25, 3, 0.95]


@pytest.mark.parametrize("template", [None, "ibm-granite-granite-3.3-2B-Instruct", "Qwen-Qwen3-0.6B"])
def test_granites_tokenizer_and_published_templates_give_the_prompts_of_transformers(tmp_path, template):
    tokenizer = AutoTokenizer.from_pretrained(GRANITE, cache_dir=tmp_path / "hub")
    text = "\n".join(text for text, _ in recorded("refact"))
    found = surefoot("tokenize", GRANITE, text=text, HF_HUB_CACHE=str(tmp_path / "hub"))
    assert found["tokens"] == tokenizer.encode(text)
    if template:
        tokenizer.chat_template = (MODELS / f"templates/{template}.jinja").read_text(encoding="utf-8")
    write_reciter(tmp_path / "model", tokenizer, [])
    for messages in [CONVERSATION[3:], CONVERSATION[::3]]:
        flags = ["--system", messages[0]["content"]] if len(messages) > 1 else []
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)
        assert run(tmp_path / "model", *flags)["prompt_tokens"] == prompt["input_ids"]

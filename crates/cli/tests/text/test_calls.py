"""Tool calls as the published templates write them: a model recites what its template wrote, and the server
must give back the calls that went in. The templates are in LLAMA_CPP_MODELS, llama.cpp's folder `models`."""

import contextlib
import json
import os
import re
import subprocess
import urllib.error
import urllib.request
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers.utils.chat_template_utils import render_jinja_template

Json = dict[str, Any]
TEMPLATES = Path(os.environ["LLAMA_CPP_MODELS"]) / "templates"
# What looks like a special token, which the tokenizer then has as one.
MARK = re.compile(r'<\|[\w"]+\|?>|<\w+\|>|<｜[\w▁]+｜>|\[/?[A-Z_]{4,}\]|</?(?:think|tool_call|\w+:\w+)>')
HEAD = 32
# A GGUF file needs a merge, and no text has these bytes.
MERGE = ("þ", "ÿ")
THOUGHT = "The file is missing."
SWITCHES = {"enable_thinking": True, "thinking": True, "reasoning": True, "reasoning_effort": "high"}

EDIT = {"type": "object", "properties": {"line": {"type": "integer"}, "to": {"type": "string"}}}
PROPERTIES = {
    "code": {"$ref": "#/$defs/Code"},
    "count": {"type": "integer"},
    "edits": {"type": "array", "items": EDIT},
    "force": {"type": "boolean"},
    "note": {"anyOf": [{"type": "string"}, {"type": "null"}]},
    "ratio": {"type": "number"},
    "text": {"type": "string"},
}
SCHEMAS = {
    "write_file": {
        "type": "object",
        "properties": {name: schema | {"description": "A part."} for name, schema in PROPERTIES.items()},
        "required": ["text"],
        "$defs": {"Code": {"type": "string"}},
    },
    "write": {"type": "object", "properties": {}},
}
TEXT = '\n  if a < b:\n\tsay("it\'s 5° 😀</parameter> {1: [2]}" + x)\n\n'
ARGUMENTS = {
    "code": "123",
    "count": -7,
    "edits": [{"line": 1, "to": "a \"b\" \\ 'c'\n"}, {"line": 2}],
    "force": True,
    "note": None,
    "ratio": 0.5,
    "text": TEXT,
}
CALLS = [("write_file", ARGUMENTS), ("write", {})]


class Family(NamedTuple):
    template: str
    # What the template writes after calls, where the reply must end.
    end: str
    calls: int = 2
    # The end tokens that the model's files name, if they are not just that one.
    listed: tuple[str, ...] = ()
    # For a template that writes no calls, or writes a finished turn otherwise than its model does.
    reply: str = ""
    # The text of a turn that has only calls.
    content: str | None = ""
    # The model is a GGUF file, which names only this end token.
    gguf_eos: str = ""

    def __str__(self) -> str:
        return self.template + ".gguf" * bool(self.gguf_eos)


LISTED = json.dumps([{"name": name, "arguments": arguments} for name, arguments in CALLS], ensure_ascii=False)
PYTHON = ", ".join(f"{key}={value!r}" for key, value in ARGUMENTS.items())
PYTHON = f"<|tool_call_start|>[write_file({PYTHON}), write()]<|tool_call_end|>"
TAGGED = "\n".join(
    f"<tool_call>\n{json.dumps(call, ensure_ascii=False)}\n</tool_call>" for call in json.loads(LISTED)
)
GEMMA_4 = f"<|channel>thought\n{THOUGHT}\n<channel|>@"
FAMILIES = [
    Family("Qwen-Qwen2.5-7B-Instruct", "<|im_end|>"),
    Family("Qwen-Qwen3-0.6B", "<|im_end|>"),
    Family("Qwen3-Coder", "<|im_end|>"),
    Family("Qwen3.5-4B", "<|im_end|>"),
    Family("meta-llama-Llama-3.1-8B-Instruct", "<|eot_id|>", calls=1),
    Family("meta-llama-Llama-3.2-3B-Instruct", "<|eot_id|>", calls=1),
    Family("mistralai-Mistral-Nemo-Instruct-2407", "</s>"),
    Family("Mistral-Small-3.2-24B-Instruct-2506", "</s>"),
    Family("mistralai-Ministral-3-14B-Reasoning-2512", "</s>"),
    Family("unsloth-mistral-Devstral-Small-2507", "</s>"),
    Family("google-gemma-4-31B-it", "<|tool_response>", listed=("</s>",)),
    Family("openai-gpt-oss-120b", "<|call|>", calls=1, listed=("<|return|>", "<|end|>")),
    Family("llm-jp-llm-jp-4.1-8b-thinking", "<|call|>", calls=1, listed=("<|return|>",)),
    Family("LFM2.5-8B-A1B", "<|im_end|>"),
    Family("LFM2.5-VL", "<|im_end|>"),
    Family("LFM2.5-Instruct", "<|im_end|>", reply=PYTHON),
    Family("LFM2-8B-A1B", "<|im_end|>", reply=PYTHON),
    Family("LFM3", "<|im_end|>"),
    Family("ibm-granite-granite-3.3-2B-Instruct", "<|end_of_text|>", reply=f"<|tool_call|>{LISTED}"),
    Family("ibm-granite-granite-3.3-2B-Instruct", "<|end_of_text|>", reply=f"<tool_call>{LISTED}"),
    Family("ibm-granite-granite-4.0", "<|end_of_text|>"),
    Family("ibm-granite-granite-4.1", "<|end_of_text|>"),
    Family("thinkingmachines-Inkling-2-Small", "<|content_model_end_sampling|>", listed=("</s>",)),
    Family("thinkingmachines-Inkling", "<|content_model_end_sampling|>", content=None),
    Family("muse-glimmer", "<|eot|>", listed=("<|eom|>",)),
    Family("muse-spark", "<|eot|>"),
    Family("microsoft-Phi-3.5-mini-instruct", "<|end|>", reply=TAGGED),
    Family("Apertus-8B-Instruct", "<|tools_suffix|>"),
    Family(
        "Apriel-1.6-15b-Thinker-fixed",
        "</s>",
        reply=f"{THOUGHT}\n[BEGIN FINAL RESPONSE]\n<tool_calls>{LISTED}</tool_calls>",
    ),
    Family("ByteDance-Seed-OSS", "<seed:eos>"),
    Family("Cohere2MoE", "<|END_OF_TURN_TOKEN|>"),
    Family("CohereForAI-c4ai-command-r7b-12-2024-tool_use", "<|END_OF_TURN_TOKEN|>"),
    Family("GLM-4.6", "</s>"),
    Family("GLM-4.7-Flash", "</s>"),
    Family("GigaChat3.1-10B-A1.8B", "<|message_sep|>", calls=1),
    Family("IFM-K2-Horizon", "<|ifm|im_end|>"),
    Family("MiniMax-M1", "<end_of_sentence>"),
    Family("MiniMax-M2", "[e~["),
    Family("NVIDIA-Nemotron-3-Nano-30B-A3B-BF16", "<|im_end|>"),
    Family(
        "NVIDIA-Nemotron-Nano-v2", "<SPECIAL_12>", reply=f"{THOUGHT}</think>\n<TOOLCALL>{LISTED}</TOOLCALL>"
    ),
    Family("NousResearch-Hermes-3-Llama-3.1-8B-tool_use", "<|im_end|>"),
    Family("deepseek-ai-DeepSeek-V3.2", "<｜end▁of▁sentence｜>"),
    Family("deepseek-ai-DeepSeek-V4", "<｜end▁of▁sentence｜>"),
    Family("inclusionai-ling-3.0-flash", "<|role_end|>"),
    Family("meetkai-functionary-medium-v3.1", "<|eom_id|>"),
    Family("moonshotai-Kimi-K2", "<|im_end|>"),
    Family("openbmb-MiniCPM5-1B", "<|im_end|>"),
    Family("poolside-Laguna-XS-2.1", "</assistant>"),
    Family("tencent-Hy3", "<｜hy_eos:opensource｜>"),
    Family("google-gemma-4-31B-it", "<|tool_response>", gguf_eos="</s>"),
    Family("openai-gpt-oss-120b", "<|call|>", calls=1, gguf_eos="<|return|>"),
    Family("LFM2.5-8B-A1B", "<|im_end|>", gguf_eos="</s>"),
    Family("muse-glimmer", "<|eot|>", gguf_eos="</s>"),
    Family("thinkingmachines-Inkling-2-Small", "<|content_model_end_sampling|>", gguf_eos="</s>"),
]
# llama.cpp's converter makes these marks of Gemma 4's ordinary added tokens.
NOT_SPECIAL = re.compile(r'<\|?(channel|tool_call|tool_response)\|?>|<\|"\|>')
QUESTION = {"role": "user", "content": "Write it."}


def tools(**fields: bool) -> list[Json]:
    functions = [{"name": name, "description": "Writes.", "parameters": it} for name, it in SCHEMAS.items()]
    return [{"type": "function", "function": function | fields} for function in functions]


def render(source: str, messages: list[Json], offered: list[Json] | None) -> str:
    variables = SWITCHES | {"bos_token": "", "eos_token": "</s>"}
    is_prompt = messages[-1]["role"] == "user"
    rendered = render_jinja_template([messages], offered, None, source, False, False, is_prompt, **variables)
    return rendered[0][0]


def written(source: str, turn: Json, offered: list[Json] | None, end: str) -> tuple[str, str]:
    """The prompt, and what the template writes after it for the assistant's turn."""
    turn = {"role": "assistant", "reasoning_content": THOUGHT, "thinking": THOUGHT} | turn
    prompt, whole = (render(source, messages, offered) for messages in ([QUESTION], [QUESTION, turn]))
    opening, reply = (text.rpartition(QUESTION["content"])[2] for text in (prompt, whole))
    # Some templates lay the start of a finished turn out otherwise than a prompt's end.
    start = re.match(r"\s*".join(map(re.escape, "".join(opening.split()))), reply.lstrip())
    assert start, (opening, reply)
    return prompt, reply.lstrip()[start.end() :].partition(end)[0].lstrip("\n")


def write_reciter(folder: Path, source: str, prompt: str, reply: str, family: Family) -> Path:
    """A Llama whose layer is all zeros, so that each token settles the next. It recites the reply and its
    end, and would then go on. No token can come twice, so a mark is a special token at first, and is later
    spelt out."""
    marks = sorted({*MARK.findall(source + reply), family.end, *family.listed, "</s>"})
    splitter = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    vocabulary = {name: at for at, name in enumerate([*sorted(splitter.alphabet()), "".join(MERGE), *marks])}

    def make_tokenizer() -> Tokenizer:
        tokenizer = Tokenizer(models.BPE(vocabulary, []))
        tokenizer.pre_tokenizer, tokenizer.decoder = splitter, decoders.ByteLevel()
        tokenizer.add_special_tokens(marks)
        return tokenizer

    def token(text: str) -> int:
        name = text if text in marks else splitter.pre_tokenize_str(text)[0][0]
        return vocabulary.setdefault(name, len(vocabulary))

    script = make_tokenizer().encode(prompt).ids[-1:]
    while reply:
        places = sorted((reply.find(it), len(it)) for it in marks if it in reply and token(it) not in script)
        place, size = places[0] if places else (len(reply), 0)
        size = size if place == 0 else place if place < 12 else 4
        while token(reply[:size]) in script:
            assert size < len(reply)
            size += 1
        script.append(token(reply[:size]))
        reply = reply[size:]
    script += [token(family.end), token("Too far.")]

    width = (len(script) // HEAD + 1) * HEAD
    embedding, head = (np.zeros((len(vocabulary), width), np.float32) for _ in range(2))
    embedding[:, 0] = 1
    for place, (last, following) in reversed([*enumerate(zip(script, script[1:], strict=False), 1)]):
        embedding[last], head[following, place] = np.eye(width)[place], 10
    tensors = {"model.embed_tokens.weight": embedding, "lm_head.weight": head}
    for norm in ["norm", "layers.0.input_layernorm", "layers.0.post_attention_layernorm"]:
        tensors[f"model.{norm}.weight"] = np.ones(width, np.float32)
    for matrix in [*(f"self_attn.{part}" for part in "qkvo"), "mlp.gate", "mlp.up", "mlp.down"]:
        shape = (width, HEAD) if matrix.endswith((".o", ".down")) else (HEAD, width)
        tensors[f"model.layers.0.{matrix}_proj.weight"] = np.zeros(shape, np.float32)
    config = {"model_type": "llama", "hidden_size": width, "intermediate_size": HEAD, "head_dim": HEAD}
    config |= {"num_attention_heads": 1, "num_hidden_layers": 1, "max_position_embeddings": 16384}
    config |= {"vocab_size": len(vocabulary), "eos_token_id": [*map(token, family.listed or [family.end])]}
    settings = {"chat_template": source, "bos_token": "", "eos_token": "</s>"}
    save_file(tensors, folder / "model.safetensors")
    make_tokenizer().save(str(folder / "tokenizer.json"))
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return write_gguf(folder, source, family.gguf_eos) if family.gguf_eos else folder


def write_gguf(folder: Path, source: str, eos: str) -> Path:
    """The reciter in a folder, as llama.cpp's converter would write it."""
    tokenizer, tensors = (
        Tokenizer.from_file(str(folder / "tokenizer.json")),
        load_file(folder / "model.safetensors"),
    )
    rows, width = tensors["lm_head.weight"].shape
    tokens, marks = [*map(tokenizer.id_to_token, range(rows))], tokenizer.get_added_tokens_decoder()
    types = [gguf.TokenType.NORMAL] * rows
    for mark in marks:
        is_ordinary = "<turn|>" in tokens and NOT_SPECIAL.fullmatch(tokens[mark])
        types[mark] = gguf.TokenType.USER_DEFINED if is_ordinary else gguf.TokenType.CONTROL
    writer = gguf.GGUFWriter(folder / "model.gguf", "llama")
    keys = {"block_count": 1, "context_length": 16384, "embedding_length": width, "feed_forward_length": HEAD}
    keys |= {"head_count": 1, "key_length": HEAD, "value_length": HEAD, "layer_norm_rms_eps": 1e-6}
    keys |= {"tokenizer_model": "gpt2", "tokenizer_pre": "gpt-2", "token_list": tokens, "token_types": types}
    keys |= {"token_merges": [" ".join(MERGE)], "eos_token_id": tokens.index(eos), "chat_template": source}
    for key, value in keys.items():
        getattr(writer, f"add_{key}")(value)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 1)
    for name, tensor in tensors.items():
        writer.add_tensor(names.get_name(name, [".weight"]), tensor)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return folder / "model.gguf"


@contextlib.contextmanager
def serve(model: Path) -> Iterator[Callable[..., str]]:
    """Gives a function that posts a request for a chat."""
    command = [os.environ["SUREFOOT_BINARY"], "serve", str(model), "--port", "0", "--device", "cpu"]
    with subprocess.Popen([*command, "--threads", "1"], stderr=subprocess.PIPE, text=True) as process:
        try:
            address = next(found for line in process.stderr if (found := re.search(r"http://\S+", line)))[0]
            [served] = json.load(urllib.request.urlopen(f"{address}/v1/models"))["data"]
            usual = {"model": served["id"], "messages": [QUESTION], "temperature": 0, "max_tokens": 400}

            def post(**body: Any) -> str:
                data = json.dumps(usual | {"chat_template_kwargs": SWITCHES} | body).encode()
                url, headers = f"{address}/v1/chat/completions", {"Content-Type": "application/json"}
                try:
                    return urllib.request.urlopen(urllib.request.Request(url, data, headers)).read().decode()
                except urllib.error.HTTPError as refusal:
                    raise AssertionError(refusal.read().decode()) from None

            yield post
        finally:
            process.kill()


def streamed(events: str) -> list[tuple[str, str]]:
    """The calls that a stream's chunks add up to."""
    calls = {}
    for event in re.findall(r"^data: (\{.*)$", events, re.MULTILINE):
        for piece in json.loads(event)["choices"][0]["delta"].get("tool_calls") or []:
            name, text = calls.get(piece["index"], (piece["function"].get("name"), ""))
            calls[piece["index"]] = (name, text + piece["function"].get("arguments", ""))
    return [*calls.values()]


def called(message: Json) -> list[tuple[str, str]]:
    assert "tool_calls" in message, message
    return [(call["function"]["name"], call["function"]["arguments"]) for call in message["tool_calls"]]


@pytest.mark.parametrize("family", FAMILIES, ids=str)
def test_the_calls_that_a_template_wrote_come_back(family: Family, tmp_path: Path) -> None:
    source, calls = (
        (TEMPLATES / f"{family.template}.jinja").read_text(encoding="utf-8"),
        CALLS[: family.calls],
    )
    given = [
        {"id": f"call0000{at}", "type": "function", "function": {"name": name, "arguments": arguments}}
        for at, (name, arguments) in enumerate(calls)
    ]
    if family.reply:
        prompt, reply = render(source, [QUESTION], tools()), family.reply
    else:
        prompt, reply = written(source, {"content": family.content, "tool_calls": given}, tools(), family.end)
    with serve(write_reciter(tmp_path, source, prompt, reply, family)) as post:
        whole = json.loads(post(tools=tools()))
        [choice] = whole["choices"]
        message, texts = choice["message"], called(choice["message"])
        assert [(name, json.loads(text)) for name, text in texts] == calls
        assert (choice["finish_reason"], message["content"] or None) == ("tool_calls", None)
        assert (message.get("reasoning_content") or None) == (THOUGHT if THOUGHT in reply else None)
        assert streamed(post(tools=tools(), stream=True)) == texts

        [held] = json.loads(post(tools=tools(strict=True), tool_choice="required"))["choices"]
        assert called(held["message"]) == texts

        [cut] = json.loads(post(tools=tools(), max_tokens=whole["usage"]["completion_tokens"] // 2))[
            "choices"
        ]
        [(_, start)] = called(cut["message"])
        assert cut["finish_reason"] == "length" and texts[0][1].startswith(start) and start != texts[0][1]

        results = [
            {"role": "tool", "tool_call_id": it["id"], "content": "Done."} for it in message["tool_calls"]
        ]
        later = json.loads(post(tools=tools(), messages=[QUESTION, message, *results], max_tokens=1))
        assert later["usage"]["prompt_tokens"] > whole["usage"]["prompt_tokens"] + len(TEXT)


@pytest.mark.parametrize(
    "family",
    [
        Family("openai-gpt-oss-120b", "<|return|>", listed=("<|return|>", "<|end|>")),
        Family("muse-glimmer", "<|eot|>", listed=("<|eom|>",)),
        Family("thinkingmachines-Inkling-2-Small", "<|content_model_end_sampling|>"),
        Family("Cohere2MoE", "<|END_OF_TURN_TOKEN|>"),
        Family("google-gemma-4-31B-it", "<turn|>", reply=GEMMA_4),
        Family("google-gemma-4-31B-it", "<turn|>", reply=GEMMA_4, gguf_eos="</s>"),
        Family("openai-gpt-oss-120b", "<|return|>", gguf_eos="</s>"),
        Family("LFM2.5-8B-A1B", "<|im_end|>", gguf_eos="</s>"),
        Family("muse-glimmer", "<|eot|>", gguf_eos="</s>"),
        Family("thinkingmachines-Inkling-2-Small", "<|content_model_end_sampling|>", gguf_eos="</s>"),
        Family(
            "ibm-granite-granite-3.3-2B-Instruct",
            "<|end_of_text|>",
            reply=f"<think>{THOUGHT}</think><response>@</response>",
        ),
    ],
    ids=str,
)
def test_thinking_and_the_answer_come_apart(family: Family, tmp_path: Path) -> None:
    source, answer = (TEMPLATES / f"{family.template}.jinja").read_text(encoding="utf-8"), '{"done": true}'
    prompt, reply = written(source, {"content": answer}, None, family.end)
    model = write_reciter(tmp_path, source, prompt, family.reply.replace("@", answer) or reply, family)
    with serve(model) as post:
        for fields in [{}, {"response_format": {"type": "json_object"}}, {"tools": tools()}]:
            [choice] = json.loads(post(**fields))["choices"]
            message = choice["message"]
            assert [message["reasoning_content"], message["content"]] == [THOUGHT, answer]
            assert choice["finish_reason"] == "stop"


@pytest.mark.parametrize(
    "template", ["openai-gpt-oss-120b", "muse-glimmer", "thinkingmachines-Inkling-2-Small"]
)
def test_a_reply_that_is_only_json_starts_within_the_answers_channel(template: str, tmp_path: Path) -> None:
    source = (TEMPLATES / f"{template}.jinja").read_text(encoding="utf-8")
    whole = render(source, [QUESTION, {"role": "assistant", "content": "@"}], None)
    write_reciter(tmp_path, source, whole, "", Family(template, "</s>"))
    (tmp_path / "schema.json").write_text('{"const": 7}')
    command = [
        os.environ["SUREFOOT_BINARY"],
        "run",
        tmp_path,
        QUESTION["content"],
        "--device",
        "cpu",
        "--json",
    ]
    reply = json.loads(
        subprocess.check_output([*command, "--json-schema", tmp_path / "schema.json"], input=b"")
    )
    prompt = Tokenizer.from_file(str(tmp_path / "tokenizer.json")).decode(reply["prompt_tokens"], False)
    assert prompt.endswith(whole[whole.index(QUESTION["content"]) : whole.rindex("@")])
    assert reply["text"].strip() == "7"

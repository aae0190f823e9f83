"""Writes a Llama whose next token depends on the last one alone, so that it recites a known script.

Its layer is all zeros. Each token of the script embeds as a direction of its own, and the output matrix
lists what follows each. All other tokens share one direction.
"""

import json
import struct
from pathlib import Path

END = "<|end|>"
SPECIAL = [END, "<|start|>", "<|python_tag|>"]
THOUGHT, SPEECH = "Let me see.", "I will look, señor."
FIRST_CALL = ["<tool_call>", '\n{"name": "weather", "arguments": {"city"', ': "Oslo"}}\n', "</tool_call>"]
SECOND_CALL = '\n<tool_call>\n{"name": "clock", "arguments": {}}\n</tool_call>'
BARE_CALL = ['{"name": "weather", "parameters": ', '{"city": ', '"Lima"}}']

# What follows the opening of the assistant's turn. The first is for Qwen's form, the second for Llama 3's.
SCRIPTS = [
    ["<|answer|>", "<think>", f"\n{THOUGHT}\n", "</think>", f"\n\n{SPEECH}\n", *FIRST_CALL, SECOND_CALL, END],
    ["<|act|>", "<|python_tag|>", *BARE_CALL, END],
    ["<|talk|>", "It is ", "warm.", END],
]

# Where a grammar forbids the script, these are taken in this order, which closes any JSON value soon.
FALLBACKS = [END, '"', "}", "]", ",", ":", "7", "{", "["]

TAGGED_TEMPLATE = """\
{%- if tools %}<|start|>tools {{ tools | tojson }}<|end|>{% endif %}
{%- for turn in messages %}<|start|>{{ turn.role }} {{ turn.content }}
{%- for call in turn.tool_calls or [] %}<tool_call>
{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}
</tool_call>{% endfor %}<|end|>{% endfor %}
{%- if add_generation_prompt %}{{ signature }}
{%- if messages[-1].role == "tool" %}<|talk|>
{%- elif enable_thinking is false %}<think></think>
{%- elif opens_thinking %}<think>
{%- else %}<|answer|>{% endif %}{% endif %}"""

BARE_TEMPLATE = """\
{%- if tools %}<|start|>tools {{ tools | tojson }}<|end|>{% endif %}
{%- for turn in messages %}<|start|>{{ turn.role }} {{ turn.content }}
{%- for call in turn.tool_calls or [] -%}
{"name": "{{ call.function.name }}", "parameters": {{ call.function.arguments | tojson }}}
{%- endfor %}<|end|>{% endfor %}
{%- if add_generation_prompt %}{{ "<|talk|>" if messages[-1].role == "tool" else "<|act|>" }}{% endif %}"""

TOOLLESS_TEMPLATE = """\
{%- for turn in messages %}<|start|>{{ turn.role }} {{ turn.content }}<|end|>{% endfor %}
{%- if add_generation_prompt %}{{ "<|talk|>" if messages | length > 2 else "<|answer|>" }}{% endif %}"""

# Writes all that a conversation has, so that two that differ in anything have different prompts.
FULL_TEMPLATE = TAGGED_TEMPLATE.replace(
    "{{ turn.content }}", "{{ turn.reasoning_content }}|{{ turn.tool_call_id }}|{{ turn.content }}"
).replace("{{ signature }}", "{{ reasoning_effort }}")

WIDTH = 32


def calling(name: str, *arguments: str):
    """Scripts that think, call a tool with these pieces of `arguments`, and then say that it is done."""
    call = ["<tool_call>", f'\n{{"name": "{name}", "arguments": ', *arguments, "}\n", "</tool_call>"]
    return [["<|answer|>", "<think>", THOUGHT, "</think>", *call, END], ["<|talk|>", "It is done.", END]]


def byte_names():
    """GPT-2's printable character for each byte."""
    plain = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    others = [byte for byte in range(256) if byte not in plain]
    return [chr(byte if byte in plain else 0x100 + others.index(byte)) for byte in range(256)]


def write_tensors(path, tensors):
    header, data = {}, b""
    for name, (shape, values) in tensors.items():
        packed = struct.pack(f"<{len(values)}f", *values)
        header[name] = {"dtype": "F32", "shape": shape, "data_offsets": [len(data), len(data) + len(packed)]}
        data += packed
    text = json.dumps(header).encode()
    path.write_bytes(struct.pack("<Q", len(text)) + text + data)


def write(folder: Path, template: str, scripts=SCRIPTS, context=2048):
    words = list(dict.fromkeys([*SPECIAL, *(word for script in scripts for word in script)]))
    ids = {chr(byte): byte for byte in range(128)} | {word: 256 + at for at, word in enumerate(words)}
    size = 256 + len(words)
    embedding, head = [0.0] * (size * WIDTH), [0.0] * (size * WIDTH)
    for token in range(size):
        embedding[token * WIDTH + max(0, token - 255)] = 1.0
    for rank, word in enumerate(FALLBACKS):
        head[ids[word] * WIDTH : (ids[word] + 1) * WIDTH] = [40.0 - 4 * rank] * WIDTH
    for script in scripts:
        for word, following in zip(script, script[1:], strict=False):
            head[ids[following] * WIDTH + ids[word] - 255] = 50.0

    tensors = {
        "model.embed_tokens.weight": ([size, WIDTH], embedding),
        "lm_head.weight": ([size, WIDTH], head),
    }
    for norm in ["norm", "layers.0.input_layernorm", "layers.0.post_attention_layernorm"]:
        tensors[f"model.{norm}.weight"] = ([WIDTH], [1.0] * WIDTH)
    for matrix in [*(f"self_attn.{part}" for part in "qkvo"), "mlp.gate", "mlp.up", "mlp.down"]:
        tensors[f"model.layers.0.{matrix}_proj.weight"] = ([WIDTH, WIDTH], [0.0] * WIDTH**2)

    plain = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False}
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
    files = {
        "config.json": {
            "model_type": "llama",
            "hidden_size": WIDTH,
            "intermediate_size": WIDTH,
            "num_attention_heads": 1,
            "num_hidden_layers": 1,
            "max_position_embeddings": context,
            "rms_norm_eps": 1e-6,
            "tie_word_embeddings": False,
            "vocab_size": size,
            "eos_token_id": ids[END],
        },
        "tokenizer_config.json": {"chat_template": template},
        "tokenizer.json": {
            "version": "1.0",
            "added_tokens": [
                {"id": ids[word], "content": word, "special": word in SPECIAL} | plain for word in words
            ],
            "pre_tokenizer": byte_level,
            "decoder": byte_level,
            "model": {
                "type": "BPE",
                "vocab": {name: at for at, name in enumerate(byte_names())},
                "merges": [],
            },
        },
    }
    folder.mkdir()
    write_tensors(folder / "model.safetensors", tensors)
    for name, contents in files.items():
        (folder / name).write_text(json.dumps(contents))

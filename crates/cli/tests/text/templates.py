"""The chat templates of llama.cpp's collection, as transformers and as Surefoot render them."""

import datetime
import json
import os
import re
import subprocess
from pathlib import Path
from typing import Any
from unittest import mock

from transformers.utils import chat_template_utils

Json = dict[str, Any]

FOLDER = Path(os.environ["LLAMA_CPP_MODELS"]) / "templates"
ALL = sorted(path.stem for path in FOLDER.glob("*.jinja"))
# Those of the families that Surefoot runs, or whose calls it reads.
FAMILIES = [
    name
    for name in ALL
    if re.search(
        "^Qwen-Qwen|^Qwen3[.-][5C]|^meta-llama|(?i:mistral)|-gemma-|Phi|granite|SmolLM|gpt-oss|^LFM|Inkling|glimmer",
        name,
    )
]
# `cargo test --no-run` builds crates/text/examples/prompts.rs beside the binary.
WRITER = Path(os.environ["SUREFOOT_BINARY"]).parent / "examples/prompts"


def ours(template: str, cases: list[Json]) -> list[Json]:
    """For each case its `text` or `error`, the `seconds` it took, and whether the template `has_tools`."""
    lines = "".join(json.dumps({"template": f"{FOLDER / template}.jinja"} | case) + "\n" for case in cases)
    output = subprocess.run([WRITER], input=lines.encode(), stdout=subprocess.PIPE, check=True).stdout
    return [json.loads(line) for line in output.splitlines()]


class Epoch(datetime.datetime):
    @classmethod
    def now(cls, tz: object = None) -> "Epoch":
        return cls(1970, 1, 1)


@mock.patch.object(chat_template_utils, "datetime", Epoch)
def theirs(template: str, case: Json, edit: tuple[str, str] = ("", "")) -> str | None:
    """The text of transformers, or None if it refuses. `edit` replaces a text in the template."""
    continues = case.get("continues", False)
    try:
        [text], _ = chat_template_utils.render_jinja_template(
            [case["messages"]],
            tools=case.get("tools"),
            chat_template=(FOLDER / f"{template}.jinja").read_text(encoding="utf-8").replace(*edit),
            add_generation_prompt=not (continues or case.get("without_generation_prompt")),
            continue_final_message=continues,
            bos_token="<s>",
            eos_token="</s>",
            unk_token="<unk>",
            **case.get("variables", {}),
        )
    except Exception:
        return None
    return str(text)


def say(role: str, content: str, **more: object) -> Json:
    return {"role": role, "content": content, **more}


def call(call_id: str, name: str, **arguments: object) -> Json:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def tool(name: str, description: str, /, **properties: object) -> Json:
    parameters = {"type": "object", "properties": properties, "required": list(properties)[:1]}
    return {
        "type": "function",
        "function": {"name": name, "description": description, "parameters": parameters},
    }

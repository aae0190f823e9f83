"""How many published templates render as in transformers, and take tools. docs/text.md has the figures."""

import functools
import re
from collections import Counter
from pathlib import Path

from templates import ALL, FAMILIES, Json, call, ours, say, theirs, tool

TOOLS = [
    tool(
        "weather",
        'Gives the "weather" in °C.',
        city={"type": "string", "description": "A city's name, <b>in full</b>."},
        days={"type": "integer", "description": "How many.", "default": 1},
        unit={"type": "string", "description": "The scale.", "enum": ["celsius", "kelvin"]},
    ),
    tool(
        "edit",
        "Changes lines.",
        lines={"type": "array", "description": "Their numbers.", "items": {"type": "number"}},
        style={"type": "object", "description": "How.", "properties": {"bold": {"type": "boolean"}}},
    ),
]
SYSTEM, QUESTION, MORE = (
    say("system", "Be brief."),
    say("user", " Is it\nwarm in Tromsø? "),
    say("user", "Why?"),
)
# transformers gives a template the thinking under both names.
THOUGHT = dict.fromkeys(["thinking", "reasoning_content"], "It lies far north.")
WEATHER = call("abc123XYZ", "weather", city='Tromsø & "Å"', days=2)
EDIT = call("def456XYZ", "edit", lines=[1, 2.5], style={"bold": True, "font": None})
COLD = say("tool", '{"degrees": -3}', tool_call_id=WEATHER["id"], name="weather")
EDITED = say("tool", "Done.", tool_call_id=EDIT["id"], name="edit")
STEP = [say("assistant", "", tool_calls=[WEATHER]), COLD]
CASES: list[Json] = [
    {"messages": [QUESTION]},
    {"messages": [SYSTEM, QUESTION, say("assistant", "No."), MORE]},
    {"messages": [QUESTION, say("assistant", "No.", **THOUGHT), MORE]},
    {"messages": [QUESTION, say("assistant", "<think>\nHm.\n</think>\n\nNo."), MORE]},
    {"messages": [SYSTEM, QUESTION, say("assistant", "No.", **THOUGHT)], "without_generation_prompt": True},
    {"messages": [QUESTION, say("assistant", "No."), say("system", "Explain."), MORE]},
    {"messages": [QUESTION], "variables": {"enable_thinking": False}},
    {
        "messages": [QUESTION],
        "variables": {"enable_thinking": True, "thinking": True, "reasoning_effort": "low"},
    },
    {"messages": [QUESTION], "tools": TOOLS},
    {"messages": [SYSTEM, QUESTION, *STEP], "tools": TOOLS},
    {"messages": [QUESTION, *STEP, say("assistant", "No."), MORE], "tools": TOOLS},
    {"messages": [QUESTION, say("assistant", "", tool_calls=[WEATHER], **THOUGHT), COLD], "tools": TOOLS},
    {
        "messages": [QUESTION, say("assistant", "Wait.", tool_calls=[WEATHER, EDIT]), COLD, EDITED],
        "tools": TOOLS,
    },
]


@functools.cache
def census() -> dict[str, tuple[str, str]]:
    """For each template, how it renders and how it takes tools."""
    found = {}
    for template in ALL:
        chat = {"messages": [SYSTEM, QUESTION, *STEP], "tools": TOOLS}
        taken, *results = ours(template, [chat, *(case | {"raw": True} for case in CASES)])
        pairs = [(it.get("text"), theirs(template, case)) for it, case in zip(results, CASES, strict=True)]
        unlike = [expected for text, expected in pairs if text != expected]
        renders = "otherwise" if any(it is not None for it in unlike) else "more" if unlike else "same"
        has_all = all(word in taken.get("text", "") for word in ["Changes lines.", "& ", "degrees"])
        found[template] = renders, "none" if not has_all else "own" if taken["has_tools"] else "described"
    return found


def test_no_template_writes_another_text_than_in_transformers() -> None:
    assert [template for template, (renders, _) in census().items() if renders == "otherwise"] == []


def test_those_of_our_families_render_the_same_and_take_tools() -> None:
    without_tools = ["HuggingFaceTB-SmolLM3-3B", "google-gemma-2-2b-it", "microsoft-Phi-3.5-mini-instruct"]
    expected = {name: ("same", "described" if name in without_tools else "own") for name in FAMILIES}
    assert {name: census()[name] for name in FAMILIES} == expected


def test_the_manual_has_the_figures() -> None:
    counts = Counter(word for words in census().values() for word in words)
    manual = (Path(__file__).parents[4] / "docs/text.md").read_text(encoding="utf-8")
    section = manual.split("## Published templates")[1].split("\n## ")[0]
    figures = [int(figure) for figure in re.findall(r"^\| (\d+) \|", section, re.MULTILINE)]
    assert figures == [counts[word] for word in ["same", "more", "own", "described", "none"]]
    assert f"{len(ALL)} templates" in section and f"{len(CASES)} conversations" in section

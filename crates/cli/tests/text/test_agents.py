"""What agents send, through the published templates of the families that Surefoot runs or reads."""

import os
import re

import pytest
from templates import FAMILIES, Json, call, ours, say, theirs, tool

TOOLS = [tool("read", "Reads a file.", path={"type": "string"}), tool("grep", "Finds text.")]
IDS = ["toolu_01A09q90qw90lq917835lq9", "call_5f1e0c7b2d9a4e63", "0"]
# Each text is a word and a number, and the numbers are in the order in which the model must see them.
SESSION = [
    say("system", "rule1"),
    say("developer", "rule2"),
    say("user", "ask3"),
    say("user", "ask4"),
    say("system", "rule5"),
    say("assistant", "", tool_calls=[call(IDS[0], "read", path="call6")], reasoning_content="thought"),
    say("tool", "result7", tool_call_id=IDS[0]),
    say("assistant", "aside8", tool_calls=[call(IDS[1], "read", path="call9")], reasoning_content="thought"),
    say("tool", "", tool_call_id=IDS[1]),
    say("user", "ask10"),
    say("assistant", "answer11"),
    say("system", "rule12"),
    say("user", "ask13"),
    say("assistant", "aside14"),
    say("assistant", "", tool_calls=[call(IDS[2], "read", path="call15")]),
    say("tool", "result16", tool_call_id=IDS[2]),
    say("system", "rule17"),
    say("assistant", ""),
    say("user", "ask18"),
]
WORD = re.compile(r"\b(?:rule|ask|call|result|aside|answer)\d\d?\b")
# Where an agent would ask for a reply.
REQUESTS = [
    at for at in range(4, len(SESSION)) if SESSION[at]["role"] == "assistant" != SESSION[at - 1]["role"]
]
# These put the tools before the user's last turn.
MOVE_TOOLS = ["mistralai-Mistral-Nemo-Instruct-2407", "Mistral-Small-3.2-24B-Instruct-2506"]

PLACE = {"type": "object", "properties": {"latitude": {"type": "number"}, "near": {"$ref": "#/$defs/Place"}}}
AWKWARD = [
    {"type": "function", "function": {"name": "bare"}},
    {"type": "function", "function": {"name": "empty", "description": None, "parameters": {}}},
    tool(
        "hard",
        "Has everything.",
        maybe={"anyOf": [{"type": "string"}, {"type": "null"}], "default": None},
        either={"anyOf": [{"type": "integer"}, {"type": "array", "items": {"type": "string"}}], "default": 3},
        listed={"type": ["string", "number", "null"]},
        level={"type": "integer", "enum": [1, 2], "default": 1},
        grid={"type": "array", "items": {"type": "array", "items": True}},
        anything=True,
        place={"$ref": "#/$defs/Place"},
    ),
]
AWKWARD[2]["function"]["parameters"]["$defs"] = {"Place": PLACE}


def texts(template: str, cases: list[Json]) -> list[str]:
    results = ours(template, cases)
    assert [result["error"] for result in results if "error" in result] == []
    return [result["text"] for result in results]


@pytest.mark.parametrize("template", FAMILIES)
@pytest.mark.parametrize("tools", [TOOLS, None], ids=["tools", "none"])
def test_every_text_of_a_session_is_written_once_in_its_place(
    template: str, tools: list[Json] | None
) -> None:
    sessions = [SESSION[:end] for end in [*REQUESTS, len(SESSION)]]
    prompts = texts(template, [{"messages": session, "tools": tools} for session in sessions])
    for session, text in zip(sessions, prompts, strict=True):
        expected, found = WORD.findall(str(session)), WORD.findall(text)
        if "gpt-oss" in template:
            # The text beside a call is thinking there, and goes when an answer follows.
            expected = [word for word in expected if word != "aside8" or "answer11" not in expected]
        if "Nemo" in template and not tools and "call6" not in expected:
            expected, found = sorted(expected), sorted(found)
        assert found == expected, text
        assert text.count("Finds text.") == bool(tools)


@pytest.mark.parametrize("template", FAMILIES)
def test_a_longer_session_starts_as_the_shorter_did(template: str) -> None:
    """But for what a template does by itself: it may drop earlier thinking, or move the tools."""
    session = [{key: it[key] for key in it if key != "reasoning_content"} for it in SESSION]
    prompts = texts(
        template, [{"messages": session[:end], "tools": TOOLS} for end in [*REQUESTS, len(session)]]
    )
    moved = r"<think>\s*</think>\s*|<\|start\|>assistant<\|channel\|>analysis<\|message\|>aside8<\|end\|>"
    moved += r"|\[AVAILABLE_TOOLS].*\[/AVAILABLE_TOOLS]" if template in MOVE_TOOLS else ""
    prompts = [re.sub(moved, "", prompt) for prompt in prompts]
    for shorter, longer in zip(prompts, prompts[1:], strict=False):
        *_, last = WORD.finditer(shorter)
        assert len(os.path.commonprefix([shorter, longer])) >= last.end(), f"{shorter}\n\n{longer}"


@pytest.mark.parametrize("template", FAMILIES)
def test_results_follow_the_order_of_their_calls_and_have_their_names(template: str) -> None:
    calls = [call(IDS[0], "read", path="call1"), call(IDS[1], "grep", path="call2")]
    results = [say("tool", "result3", tool_call_id=IDS[0]), say("tool", "result4", tool_call_id=IDS[1])]
    start = [say("user", "ask0"), say("assistant", "", tool_calls=calls)]
    nameless = [start[0], start[1] | {"tool_calls": [{"function": it["function"]} for it in calls]}]
    by_name = [say("tool", "result4", name="grep"), say("tool", "result3", name="read")]
    sessions = [start + results, start + results[::-1], nameless + by_name]
    ordered, swapped, without_ids = texts(template, [{"messages": it, "tools": TOOLS} for it in sessions])
    assert ordered == swapped
    words = WORD.findall(ordered)
    assert words[1:] in (["call1", "call2", "result3", "result4"], ["call1", "result3", "call2", "result4"])
    assert WORD.findall(without_ids) == words
    if re.search("gpt-oss|gemma-4|Inkling|glimmer", template):
        for text in [ordered, without_ids]:
            assert [re.findall("read|grep", text.split(it)[0])[-1] for it in words if "result" in it] == [
                "read",
                "grep",
            ]
    if template in MOVE_TOOLS:
        ids = re.findall(r'(?:id": "|\[CALL_ID]|\[TOOL_RESULTS])(\w+)', ordered)
        assert (
            ids[:2] == ids[2:]
            and len(set(ids)) == 2
            and all(re.fullmatch("[0-9A-Za-z]{9}", it) for it in ids)
        )


@pytest.mark.parametrize("template", FAMILIES)
def test_awkward_tools_are_shown_with_all_their_parameters(template: str) -> None:
    [text] = texts(template, [{"messages": [say("user", "Go.")], "tools": AWKWARD}])
    names = ["bare", "empty", "latitude", *AWKWARD[2]["function"]["parameters"]["properties"]]
    assert [name for name in names if name not in text] == []


@pytest.mark.parametrize("template", FAMILIES)
def test_what_a_template_writes_whole_has_the_prompt_of_transformers(template: str) -> None:
    chat = [say("user", "Hi."), say("assistant", "Hello."), say("user", "Why?")]
    cases = [{"messages": chat}, {"messages": [*chat, say("assistant", "Because ")], "continues": True}]
    if "gemma-2" not in template:
        cases.append({"messages": [say("system", "Be brief."), *chat]})
    step = [
        say("assistant", "", tool_calls=[call("abcDEF123", "read", path="call1")], reasoning_content="Hm."),
        say("tool", "Text.", tool_call_id="abcDEF123", name="read"),
    ]
    agent = {"messages": [*chat, *step], "tools": TOOLS}
    # transformers drops the thinking for a template that wants it in blocks.
    if (
        all(it in (theirs(template, agent) or "") for it in ["call1", "Finds text."])
        and "Ministral" not in template
    ):
        cases.append(agent)
    assert texts(template, cases) == [theirs(template, case) for case in cases]


@pytest.mark.parametrize(
    ("template", "written"),
    [
        ("Qwen3.5-4B", "<think>\nthought\n</think>\n\naside8\n\n<tool_call>"),
        (
            "openai-gpt-oss-120b",
            "<|channel|>analysis<|message|>thought\n\naside8<|end|><|start|>assistant to=",
        ),
        ("mistralai-Ministral-3-14B-Reasoning-2512", "[THINK]thought[/THINK]aside8[TOOL_CALLS]read"),
        ("Mistral-Small-3.2-24B-Instruct-2506", "[/TOOL_RESULTS]aside8[TOOL_CALLS]read[CALL_ID]"),
        ("google-gemma-4-31B-it", "<|channel>thought\nthought\n<channel|>aside8<|tool_call>call:read{"),
        ("LFM2.5-8B-A1B", "<think>thought</think>aside8<|tool_call_start|>"),
        (
            "thinkingmachines-Inkling-2-Small",
            "<|content_thinking|>thought<|end_message|><|message_model|><|content_text|>aside8",
        ),
        ("muse-glimmer", "to=self<|message|>thought<|eom|><|start|>assistant to=user<|message|>aside8"),
    ],
)
def test_thinking_and_text_stand_before_their_call(template: str, written: str) -> None:
    [text] = texts(template, [{"messages": SESSION[:9], "tools": TOOLS}])
    assert written in text


@pytest.mark.parametrize(
    ("template", "think", "effort", "variables"),
    [
        ("Qwen3.5-4B", False, "none", {"enable_thinking": False}),
        ("google-gemma-4-31B-it", True, "low", {"enable_thinking": True}),
        ("ibm-granite-granite-3.3-2B-Instruct", True, None, {"thinking": True}),
        ("openai-gpt-oss-120b", True, "minimal", {"reasoning_effort": "low"}),
        ("openai-gpt-oss-120b", True, "xhigh", {"reasoning_effort": "high"}),
        ("muse-glimmer", True, "medium", {"reasoning_strength": "medium"}),
        ("muse-spark", True, "max", {"reasoning_effort": "high"}),
        ("muse-spark", False, None, {"disable_reasoning": True}),
        ("thinkingmachines-Inkling-2-Small", False, "high", {"reasoning_effort": "none"}),
        ("thinkingmachines-Inkling-2-Small", True, "minimal", {"reasoning_effort": "minimal"}),
        ("Kimi-K3", True, "medium", {"thinking_effort": "high"}),
        ("IFM-K2-Horizon", True, "minimal", {"reasoning_effort": "low"}),
        ("tencent-Hy3", True, None, {"reasoning_effort": "high"}),
        ("tencent-Hy3", True, "minimal", {"reasoning_effort": "low"}),
        ("deepseek-ai-DeepSeek-V4", True, "low", {"thinking": True}),
        ("deepseek-ai-DeepSeek-V4", True, "xhigh", {"thinking": True, "reasoning_effort": "max"}),
        ("MiniMax-M3", False, None, {"thinking_mode": "disabled"}),
        ("ByteDance-Seed-OSS", True, "medium", {"thinking_budget": 4096}),
        ("ByteDance-Seed-OSS", False, "none", {"thinking_budget": 0}),
    ],
)
def test_thinking_is_set_as_the_template_offers(
    template: str, think: bool, effort: str | None, variables: Json
) -> None:
    case = {"messages": [say("user", "Go.")]}
    [text] = texts(template, [case | {"think": think, "effort": effort}])
    assert text == theirs(template, case | {"variables": variables}) != theirs(template, case)


def test_gemma_4_shows_parameters_that_are_named_as_a_schemas_keywords() -> None:
    """As its template writes them once it skips no name."""
    names = ["type_id", "description", "Type", "type", "typo", "properties", "required", "nullable", "a"]
    inner = {"type": "object", "properties": {name: {"type": "string"} for name in names}}
    parameters = {"rows": {"type": "array", "items": inner}} | dict.fromkeys(names, inner)
    case = {"messages": [say("user", "Go.")], "tools": [tool("task", "Runs.", **parameters)]}
    skipping, template = "if key not in standard_keys", "google-gemma-4-31B-it"
    assert (
        texts(template, [case]) == [theirs(template, case, (skipping, "if true"))] != [theirs(template, case)]
    )


@pytest.mark.parametrize("template", ["google-gemma-4-31B-it", "openai-gpt-oss-120b"])
def test_a_long_session_is_written_as_in_transformers_and_in_linear_time(template: str) -> None:
    def session(steps: int) -> Json:
        messages = [say("system", "Be brief."), say("user", "Go.")]
        for at in range(steps):
            calls = [call(f"call{at:05}", "read", path="a")]
            messages += [say("assistant", "", tool_calls=calls, thinking="Hm.", reasoning_content="Hm.")]
            messages += [say("tool", "Text.", tool_call_id=calls[0]["id"])]
            messages += [say("assistant", "Done."), say("user", "More.")] * (at in (3, 11))
        return {"messages": messages, "tools": TOOLS, "raw": True}

    assert texts(template, [session(20)]) == [theirs(template, session(20))]
    results = ours(template, [session(100)] * 3 + [session(1600)] * 3)
    assert [it["error"] for it in results if "error" in it] == []
    short, long = (min(it["seconds"] for it in runs) for runs in [results[:3], results[3:]])
    # Linear time gives 16, and quadratic time about 200.
    assert long / short < 64

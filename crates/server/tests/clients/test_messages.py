"""Anthropic's Messages API, through its own package."""

import re

import anthropic
import pytest
from conftest import KEY
from scripted import SPEECH, THOUGHT
from shapes import CITY, NOTHING, QUESTION, SIDES, announcement, called, chat_tool, result, turn

WEATHER = {"name": "weather", "description": "Looks outside.", "input_schema": CITY}
CLOCK = {"name": "clock", "input_schema": NOTHING}
CHAT_TOOLS = [chat_tool("weather", "Looks outside.", CITY), chat_tool("clock", "", NOTHING)]
ADAPTIVE = {"type": "adaptive"}
FORMAT = {"type": "json_schema", "schema": SIDES}
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}


@pytest.fixture
def messages(agents_address):
    client = anthropic.Anthropic(
        base_url=agents_address, api_key=KEY, max_retries=0, _strict_response_validation=True
    )
    return client.messages


@pytest.fixture
def asking(salt):
    def parameters(extra=None, **given):
        usual = {"model": "tagged", "max_tokens": 200, "messages": [turn("user", QUESTION)]}
        return usual | {"extra_body": salt | {"temperature": 0} | (extra or {})} | given

    return parameters


@pytest.fixture
def ask(messages, asking):
    """The whole message, which a stream must agree with."""

    def both(**given):
        whole = messages.create(**asking(**given))
        with messages.stream(**asking(**given)) as stream:
            built = stream.get_final_message()
        assert (content(built), built.stop_reason) == (content(whole), whole.stop_reason)
        assert (built.stop_sequence, prompt_tokens(built)) == (whole.stop_sequence, prompt_tokens(whole))
        assert built.usage.output_tokens == whole.usage.output_tokens
        assert built.device["id"] == whole.device["id"]
        return whole

    return both


def content(message):
    told = {"thinking": ["thinking"], "text": ["text"], "tool_use": ["name", "input"]}
    return [(block.type, *(getattr(block, name) for name in told[block.type])) for block in message.content]


def prompt_tokens(message):
    usage = message.usage
    return usage.input_tokens + usage.cache_read_input_tokens + usage.cache_creation_input_tokens


def text(words, **more):
    return {"type": "text", "text": words} | more


def test_thinking_text_and_calls_come_as_blocks(ask):
    message = ask(tools=[WEATHER, CLOCK], thinking=ADAPTIVE)
    calls = [("tool_use", "weather", {"city": "Oslo"}), ("tool_use", "clock", {})]
    assert content(message) == [("thinking", THOUGHT), ("text", SPEECH), *calls]
    assert message.stop_reason == "tool_use" and message.usage.output_tokens_details.thinking_tokens == 3
    one = {"type": "auto", "disable_parallel_tool_use": True}
    assert content(ask(tools=[WEATHER, CLOCK], tool_choice=one))[1:] == calls[:1]


def test_a_message_says_why_it_ended(ask):
    stopped = ask(stop_sequences=["never", "look"])
    assert (stopped.stop_reason, stopped.stop_sequence) == ("stop_sequence", "look")
    assert content(stopped) == [("text", "\n\nI will ")]
    assert [ask().stop_reason, ask(max_tokens=1).stop_reason] == ["end_turn", "max_tokens"]
    assert content(ask(max_tokens=0)) == [("text", "")]
    cut = ask(tools=[WEATHER], max_tokens=3)
    assert (cut.stop_reason, content(cut)[-1]) == ("max_tokens", ("tool_use", "weather", {}))
    room = 2048 - prompt_tokens(stopped)
    full = ask(messages=[turn("user", QUESTION + "x" * room)])
    assert full.stop_reason == "model_context_window_exceeded"


def test_a_choice_of_tool_and_a_schema_overrule_the_model(ask):
    dice = {"name": "dice", "input_schema": SIDES}
    for tools, choice in [([WEATHER, dice], {"type": "tool", "name": "dice"}), ([dice], {"type": "any"})]:
        assert content(ask(tools=tools, tool_choice=choice)) == [("tool_use", "dice", {"sides": 20})]
    assert ask(tools=[WEATHER], tool_choice={"type": "none"}).stop_reason == "end_turn"
    held = ask(output_config={"format": FORMAT}, thinking=ADAPTIVE)
    assert content(held) == [("thinking", THOUGHT), ("text", '{"sides": 20}')]


@pytest.mark.parametrize(
    ("given", "effort"),
    [
        ({}, "none"),
        ({"thinking": {"type": "disabled"}, "output_config": {"effort": "high"}}, "none"),
        ({"thinking": ADAPTIVE}, "medium"),
        ({"thinking": ADAPTIVE, "output_config": {"effort": "high"}}, "high"),
        ({"thinking": {"type": "enabled", "budget_tokens": 1024}}, "low"),
        ({"thinking": {"type": "enabled", "budget_tokens": 31999}}, "high"),
    ],
)
def test_thinking_becomes_a_level(ask, assert_was_prompt, given, effort):
    assert_was_prompt(prompt_tokens(ask(**given)), [turn("user", QUESTION)], reasoning_effort=effort)


@pytest.mark.parametrize("display", ["summarized", "omitted"])
def test_a_round_of_calls_goes_back_with_its_thinking(ask, assert_was_prompt, display):
    given = {"tools": [WEATHER, CLOCK], "thinking": ADAPTIVE | {"display": display}}
    given["system"] = [text("Be brief."), text("Be kind.", cache_control={"type": "ephemeral"})]
    first = ask(**given)
    assert first.content[0].thinking == ("" if display == "omitted" else THOUGHT)
    weather, clock = (block.id for block in first.content[2:])
    results = [
        {"type": "tool_result", "tool_use_id": weather, "content": [text("Warm."), text("Dry.")]},
        {"type": "tool_result", "tool_use_id": clock, "content": "It has stopped.", "is_error": True},
    ]
    later = [turn("system", [text("It is late.")]), turn("user", [text("Well?"), text(QUESTION)])]
    history = [turn("user", QUESTION), turn("assistant", first.content), turn("user", results)]
    assert content(ask(messages=history, **given)) == [("text", "It is warm.")]

    calls = [(weather, "weather", {"city": "Oslo"}), (clock, "clock", {})]
    expected = [
        turn("system", "Be brief.\nBe kind."),
        turn("user", QUESTION),
        called(SPEECH, *calls, reasoning_content=THOUGHT),
        result(weather, "Warm.\nDry."),
        result(clock, "Error: It has stopped."),
        turn("system", "It is late."),
        turn("user", f"Well?\n{QUESTION}"),
    ]
    tokens = prompt_tokens(ask(messages=history + later, **given))
    assert_was_prompt(tokens, expected, tools=CHAT_TOOLS, reasoning_effort="medium")


def test_a_last_turn_of_the_assistants_is_continued(ask):
    begun = [turn("user", QUESTION), turn("assistant", "It is ")]
    assert content(ask(messages=begun)) == [("text", "warm.")]


def test_claude_codes_changing_first_line_does_not_spoil_the_cache(messages, asking):
    def usage(stamp, as_blocks):
        parts = [f"x-anthropic-billing-header: cc_version=2.1; cch={stamp};", "Be brief. " * 50]
        system = [*map(text, parts)] if as_blocks else "\n".join(parts)
        with messages.stream(**asking(system=system)) as stream:
            return next(iter(stream)).message.usage.model_copy()

    cold, warm = usage("0a1b2", True), usage("77f3e", False)
    assert cold.cache_read_input_tokens == 0 and warm.input_tokens <= 64
    counted = messages.count_tokens(
        model="tagged", system="Be brief. " * 50, messages=[turn("user", QUESTION)]
    )
    assert counted.input_tokens == cold.input_tokens == warm.input_tokens + warm.cache_read_input_tokens


def test_a_deferred_tool_is_told_of_where_the_conversation_loads_it(ask, assert_was_prompt):
    tools = [CLOCK, WEATHER | {"defer_loading": True}]
    assert "weather" not in [block[1] for block in content(ask(tools=tools))]
    found = {
        "type": "tool_result",
        "tool_use_id": "a",
        "content": [{"type": "tool_reference", "tool_name": "weather"}],
    }
    search = {"type": "tool_use", "id": "a", "name": "clock", "input": {}}
    history = [turn("user", "Hi"), turn("assistant", [search]), turn("user", [found, text(QUESTION)])]
    message = ask(tools=tools, messages=history)
    assert content(message)[1] == ("tool_use", "weather", {"city": "Oslo"})
    told = result("a", announcement("weather", "Looks outside.", CITY))
    expected = [turn("user", "Hi"), called("", ("a", "clock", {})), told, turn("user", QUESTION)]
    assert_was_prompt(prompt_tokens(message), expected, tools=CHAT_TOOLS[1:], reasoning_effort="none")

    def calls_after(kind, tool):
        changed = [*history, turn("system", [{"type": kind, "tool": tool}])]
        return [block[1] for block in content(ask(tools=tools, messages=changed))[1:]]

    assert calls_after("tool_removal", {"type": "tool_reference", "name": "clock"}) == ["weather"]
    tools = [CLOCK]
    assert calls_after("tool_addition", {"type": "tool_definition", "definition": WEATHER}) == [
        "weather",
        "clock",
    ]


def test_what_is_unknown_is_accepted_and_named(messages, asking, assert_was_prompt):
    seen = [
        {"type": "tool_result", "tool_use_id": "a", "content": [IMAGE]},
        {"type": "smell"},
        text(QUESTION),
    ]
    look = turn("assistant", [{"type": "tool_use", "id": "a", "name": "clock", "input": {}}])
    hosted = {"type": "web_search_20250305", "name": "web_search"}
    given = asking(
        {"moon phase,\n": 3}, tools=[hosted], messages=[turn("user", "Hi"), look, turn("user", seen)]
    )
    response = messages.with_raw_response.create(**given)
    assert response.headers["surefoot-ignored"].split(", ") == [
        "messages[].content[].content[].type=image",
        "messages[].content[].type=smell",
        "moon?phase??",
        "tools[].type=web_search_20250305",
    ]
    unseen = result("a", "[The result has an image or a file here, which you cannot see.]")
    expected = [turn("user", "Hi"), called("", ("a", "clock", {})), unseen, turn("user", QUESTION)]
    assert_was_prompt(prompt_tokens(response.parse()), expected, reasoning_effort="none")
    assert (
        "surefoot-ignored"
        not in messages.with_raw_response.create(**asking(metadata={"user_id": "a"})).headers
    )


def test_a_template_without_tools_gets_them_and_the_reply_says_so(ask):
    message = ask(model="toolless", tools=[WEATHER])
    assert content(message)[-1] == ("tool_use", "weather", {"city": "Oslo"}) and message.tools_described
    assert not hasattr(ask(tools=[WEATHER]), "tools_described")


@pytest.mark.parametrize("stream", [False, True])
def test_an_overlong_prompt_gets_the_words_on_which_claude_code_compacts(messages, asking, stream):
    def refusal(length):
        with pytest.raises(anthropic.BadRequestError) as caught:
            messages.create(**asking(messages=[turn("user", "x" * length)], stream=stream))
        assert caught.value.body["error"]["type"] == "invalid_request_error"
        return caught.value.body["error"]["message"]

    tokens = messages.count_tokens(model="tagged", messages=[turn("user", "x" * 3000)]).input_tokens
    assert tokens > 3000 and refusal(3000).startswith(f"prompt is too long: {tokens} tokens > 2048 maximum")
    assert refusal(1_000_000).startswith("prompt is too long")


@pytest.mark.parametrize(
    ("given", "field"),
    [
        ({"messages": [turn("user", [IMAGE])]}, "messages[0].content[0].type"),
        ({"messages": [turn("tool", "Hi")]}, "messages[0].role"),
        ({"messages": []}, "messages"),
        ({"messages": [turn("user", "Hi"), turn("assistant", "{")], "output_format": FORMAT}, "messages"),
        ({"max_tokens": None}, "max_tokens"),
        ({"tools": [WEATHER | {"name": "a b"}]}, "tools[0].name"),
        ({"tools": [WEATHER | {"input_schema": {"type": "array"}}]}, "tools[0].input_schema"),
        ({"tools": [WEATHER], "tool_choice": {"type": "tool", "name": "dice"}}, "tool_choice"),
        (
            {"output_config": {"format": {"type": "json_schema", "schema": {"type": "hue"}}}},
            "output_config.format",
        ),
    ],
)
def test_a_refusal_names_its_field(messages, asking, given, field):
    with pytest.raises(anthropic.BadRequestError) as caught:
        messages.create(**asking(given))
    assert re.match(f"'{re.escape(field)}'", caught.value.body["error"]["message"])


def test_the_key_comes_in_either_header_and_errors_have_anthropics_shape(agents_address, asking):
    def create(model="tagged", **key):
        return anthropic.Anthropic(base_url=agents_address, **key).messages.create(**asking(model=model))

    assert create(auth_token=KEY, default_headers={"x-api-key": "another"}).content
    for given, kind in [
        ({"api_key": "no"}, "authentication"),
        ({"api_key": KEY, "model": "no"}, "not_found"),
    ]:
        with pytest.raises(anthropic.APIStatusError) as caught:
            create(**given)
        assert [caught.value.body["type"], caught.value.body["error"]["type"]] == ["error", f"{kind}_error"]

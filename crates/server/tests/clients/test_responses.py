"""OpenAI's Responses API, through its own package."""

import json
from typing import Literal

import openai
import pydantic
import pytest
from conftest import connect
from scripted import SPEECH, THOUGHT
from shapes import CITY, NOTHING, QUESTION, SIDES, announcement, called, chat_tool, function, result, turn

DEFINITIONS = [("weather", "Looks outside.", CITY), ("clock", "", NOTHING)]
WEATHER, CLOCK = ({"type": "function"} | function(*definition) for definition in DEFINITIONS)
CHAT_TOOLS = [chat_tool(*definition) for definition in DEFINITIONS]
CALLS = [("function_call", "weather", '{"city": "Oslo"}'), ("function_call", "clock", "{}")]


@pytest.fixture
def responses(agents_address):
    return connect(agents_address).responses


@pytest.fixture
def asking(salt):
    def parameters(extra=None, **given):
        usual = {"model": "tagged", "input": QUESTION, "temperature": 0, "max_output_tokens": 200}
        return usual | {"extra_body": salt | (extra or {})} | given

    return parameters


@pytest.fixture
def ask(responses, asking):
    """The whole response, which a stream's pieces, its items and its last event must all agree with."""

    def both(**given):
        whole = responses.create(**asking(**given))
        events = list(responses.create(stream=True, **asking(**given)))
        assert [event.sequence_number for event in events] == list(range(len(events)))
        assert [events[0].type, events[-1].type] == ["response.created", f"response.{whole.status}"]
        items, pieces = [], {}
        for event in events:
            if event.type == "response.output_item.added":
                assert event.output_index == len(items) == len(pieces)
                pieces[event.item.id] = ""
            elif event.type == "response.output_item.done":
                items.append(event.item)
            elif event.type.endswith(".delta"):
                assert event.output_index == len(items)
                pieces[event.item_id] += event.delta
        assert items == events[-1].response.output and output(events[-1].response) == output(whole)
        texts = [told[-1] if isinstance(told[-1], str) else "" for told in output(whole)]
        assert list(pieces.values()) == texts
        return whole

    return both


def output(response):
    def told(item):
        if item.type in ("message", "reasoning"):
            return item.type, "".join(part.text for part in item.content or item.summary)
        given = item.input if item.type == "custom_tool_call" else item.arguments
        return item.type, getattr(item, "name", None), given

    return [*map(told, response.output)]


def returned(id, text):
    return {"type": "function_call_output", "call_id": id, "output": text}


def test_thinking_text_and_calls_come_as_items(ask):
    response = ask(tools=[WEATHER, CLOCK])
    assert output(response) == [("reasoning", THOUGHT), ("message", SPEECH), *CALLS]
    assert response.status == "completed" and response.output_text == SPEECH and response.device["id"]
    assert response.usage.output_tokens_details.reasoning_tokens == 3
    assert output(ask(tools=[WEATHER, CLOCK], parallel_tool_calls=False))[2:] == CALLS[:1]
    assert ask(reasoning={"summary": "auto"}).output[0].summary[0].text == THOUGHT
    assert ask(reasoning={"effort": "none"}).output[0].type == "message"
    assert ask(model="toolless", tools=[WEATHER]).tools_described


def test_a_response_that_is_cut_short_says_so(ask):
    response = ask(tools=[WEATHER], max_output_tokens=6)
    assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert [item.status for item in response.output] == ["completed", "completed", "incomplete"]


def test_a_choice_of_tool_and_a_schema_overrule_the_model(ask, responses, asking):
    dice = {"type": "function", "name": "dice"}
    for choice in [dice, {"type": "allowed_tools", "mode": "required", "tools": [dice]}]:
        response = ask(tools=[WEATHER, dice | {"parameters": SIDES}], tool_choice=choice)
        assert output(response)[1:] == [("function_call", "dice", '{"sides": 20}')]

    class Throw(pydantic.BaseModel):
        sides: Literal[20]

    assert responses.parse(text_format=Throw, **asking()).output_parsed == Throw(sides=20)
    with responses.stream(text_format=Throw, **asking()) as stream:
        assert stream.get_final_response().output_parsed == Throw(sides=20)


@pytest.mark.parametrize("way", ["items", "summaries", "sealed", "references", "previous"])
def test_every_way_to_go_on_gives_the_same_prompt(ask, assert_was_prompt, way):
    given = {
        "tools": [WEATHER, CLOCK],
        "instructions": "Be brief.",
        "include": ["reasoning.encrypted_content"],
    }
    first = ask(**given, reasoning={"summary": "auto" if way == "summaries" else None})
    items = [item.model_dump(exclude_none=True) for item in first.output]
    items[0].pop("content" if way == "sealed" else "encrypted_content")
    weather, clock = (item.call_id for item in first.output[2:])
    later = [returned(weather, "Warm."), returned(clock, [{"type": "input_text", "text": "Noon."}])]
    later += [turn("developer", "It is late."), turn("user", [{"type": "input_text", "text": QUESTION}])]
    if way == "previous":
        second = ask(**given, previous_response_id=first.id, input=later)
    else:
        items = [{"id": item["id"]} for item in items] if way == "references" else items
        second = ask(**given, input=[turn("user", QUESTION), *items, *later], store=False)
    assert second.usage.input_tokens_details.cached_tokens > first.usage.input_tokens - 70

    calls = [(weather, "weather", {"city": "Oslo"}), (clock, "clock", {})]
    expected = [turn("system", "Be brief."), turn("user", QUESTION)]
    expected += [
        called(SPEECH, *calls, reasoning_content=THOUGHT),
        result(weather, "Warm."),
        result(clock, "Noon."),
    ]
    expected += [turn("system", "It is late."), turn("user", QUESTION)]
    assert_was_prompt(second.usage.input_tokens, expected, tools=CHAT_TOOLS)


def test_a_response_is_kept_without_its_instructions_until_it_is_deleted(ask, responses):
    def count(**given):
        return responses.input_tokens.count(model="tagged", input="And?", **given).input_tokens

    plain, instructed, unstored = ask(), ask(instructions="Be brief."), ask(store=False)
    assert count(previous_response_id=plain.id) == count(previous_response_id=instructed.id) > count()
    assert responses.retrieve(plain.id) == plain
    child = ask(previous_response_id=plain.id, input="And?")
    assert child.usage.input_tokens == count(previous_response_id=plain.id)
    responses.delete(plain.id)
    assert count(previous_response_id=child.id) > child.usage.input_tokens
    for gone in [plain, unstored]:
        with pytest.raises(openai.NotFoundError) as caught:
            count(previous_response_id=gone.id)
        assert (caught.value.code, caught.value.param) == (
            "previous_response_not_found",
            "previous_response_id",
        )


def test_a_custom_tool_takes_free_text(ask, responses, asking):
    patch = {"type": "custom", "name": "patch"}
    response = ask(model="patch", tools=[patch])
    assert output(response)[1:] == [("custom_tool_call", "patch", 'a"b\né')]
    done = returned(response.output[1].call_id, "Patched.") | {"type": "custom_tool_call_output"}
    history = [turn("user", QUESTION), *response.output, done]
    sent = ask(model="patch", tools=[patch], input=history)
    stored = ask(model="patch", tools=[patch], input=[done], previous_response_id=response.id)
    assert sent.output_text == "It is done." and sent.usage.input_tokens == stored.usage.input_tokens

    digits = patch | {"format": {"type": "grammar", "syntax": "regex", "definition": r"\d{3}"}}
    assert output(ask(model="patch", tools=[digits]))[1][2] == "777"
    lark = patch | {"format": {"type": "grammar", "syntax": "lark", "definition": 'start: "x"'}}
    shown = responses.with_raw_response.create(**asking(model="patch", tools=[lark]))
    assert shown.headers["surefoot-ignored"] == "tools[].format.syntax=lark"
    assert shown.parse().usage.input_tokens > response.usage.input_tokens + len('start: "x"')


def test_a_call_within_a_namespace_names_it(ask, assert_was_prompt):
    sky = {"type": "namespace", "name": "sky", "description": "The sky.", "tools": [WEATHER]}
    [_, call] = ask(model="namespaced", tools=[sky]).output
    assert (call.namespace, call.name, json.loads(call.arguments)) == ("sky", "weather", {"city": "Oslo"})
    history = [turn("user", "Hi"), call, returned(call.call_id, QUESTION)]
    tokens = ask(model="namespaced", tools=[sky], input=history).usage.input_tokens
    expected = [turn("user", "Hi"), called("", (call.call_id, "sky__weather", {"city": "Oslo"}))]
    tools = [chat_tool("sky__weather", "The sky.\nLooks outside.", CITY)]
    assert_was_prompt(tokens, [*expected, result(call.call_id, QUESTION)], "namespaced", tools=tools)


def test_a_tool_that_a_search_finds_can_be_called_from_then_on(ask, assert_was_prompt):
    search = {"type": "tool_search", "execution": "client", "description": "Finds.", "parameters": NOTHING}
    [_, call] = ask(model="search", tools=[search]).output
    assert (call.type, call.arguments) == ("tool_search_call", {"query": "rain"})
    found = {"type": "tool_search_output", "call_id": call.call_id, "execution": "client", "tools": [WEATHER]}
    response = ask(tools=[search], input=[turn("user", "Hi"), call, found, turn("user", QUESTION)])
    assert output(response)[2:] == CALLS[:1]
    assert output(ask(tools=[search], previous_response_id=response.id))[2:] == CALLS[:1]
    expected = [turn("user", "Hi"), called("", (call.call_id, "tool_search", {"query": "rain"}))]
    expected += [result(call.call_id, announcement(*DEFINITIONS[0])), turn("user", QUESTION)]
    assert_was_prompt(
        response.usage.input_tokens, expected, tools=[chat_tool("tool_search", "Finds.", NOTHING)]
    )


def test_tools_at_the_start_of_the_input_are_listed_and_stay_with_the_conversation(ask, assert_was_prompt):
    first = ask(
        input=[{"type": "additional_tools", "role": "developer", "tools": [WEATHER]}, turn("user", QUESTION)]
    )
    assert_was_prompt(first.usage.input_tokens, [turn("user", QUESTION)], tools=CHAT_TOOLS[:1])
    assert output(ask(previous_response_id=first.id))[2:] == CALLS[:1]


def test_what_is_unknown_is_accepted_and_named(responses, asking):
    given = asking({"moon": 3}, tools=[{"type": "web_search"}], text={"verbosity": "low"}, truncation="auto")
    given["input"] = [turn("user", QUESTION), {"type": "web_search_call", "id": "a", "status": "completed"}]
    response = responses.with_raw_response.create(**given)
    named = "input[].type=web_search_call, moon, text.verbosity, tools[].type=web_search, truncation=auto"
    assert response.headers["surefoot-ignored"] == named
    assert response.parse().usage.input_tokens == responses.create(**asking()).usage.input_tokens


@pytest.mark.parametrize("stream", [False, True])
def test_an_overlong_prompt_gets_the_code_that_codex_looks_for(responses, asking, stream):
    with pytest.raises(openai.APIError) as caught:
        list(responses.create(**asking(input="x" * 3000, stream=stream)))
    assert caught.value.code == "context_length_exceeded"


@pytest.mark.parametrize(
    ("given", "field"),
    [
        ({"input": [turn("user", [{"type": "input_image", "image_url": "a"}])]}, "input[0].content[0].type"),
        ({"input": []}, "input"),
        ({"input": [{"id": "msg_7"}]}, "input[0].id"),
        ({"background": True}, "background"),
        ({"conversation": "a"}, "conversation"),
        ({"top_logprobs": 3}, "top_logprobs"),
        ({"reasoning": {"effort": "frantic"}}, "reasoning.effort"),
        ({"tools": [WEATHER | {"parameters": 3}]}, "tools[0].parameters"),
        ({"tools": [WEATHER], "tool_choice": {"type": "web_search"}}, "tool_choice.type"),
        ({"text": {"format": {"type": "json_schema", "schema": {"type": "hue"}}}}, "text.format"),
    ],
)
def test_a_refusal_names_its_field(responses, asking, given, field):
    with pytest.raises(openai.BadRequestError) as caught:
        responses.create(**asking(given))
    assert caught.value.param == field

"""Thinking, tool calls and JSON, on models that recite a script."""

import json
from typing import Literal

import jsonschema
import openai
import pydantic
import pytest
from scripted import SPEECH, THOUGHT

QUESTION = [{"role": "user", "content": "How is the weather?"}]


def tool(name, properties, **more):
    parameters = {"type": "object", "properties": properties, "required": list(properties)}
    parameters["additionalProperties"] = False
    return {"type": "function", "function": {"name": name, "parameters": parameters} | more}


WEATHER, CLOCK = tool("weather", {"city": {"type": "string"}}), tool("clock", {})
DICE = tool("dice", {"sides": {"enum": [20]}})


def named(name):
    return {"type": "function", "function": {"name": name}}


def ask(client, model="tagged", **parameters):
    """The reasoning, the content, the calls and the finish reason, which a stream must agree with."""
    parameters = {"model": model, "messages": QUESTION, "temperature": 0, "max_tokens": 200} | parameters
    choice = client.chat.completions.create(**parameters).choices[0]
    calls = [(call.function.name, call.function.arguments) for call in choice.message.tool_calls or []]
    whole = (getattr(choice.message, "reasoning_content", ""), choice.message.content or "", calls)

    reasoning, content, calls, ids = "", "", [], set()
    for chunk in client.chat.completions.create(stream=True, **parameters):
        delta = chunk.choices[0].delta
        reasoning += getattr(delta, "reasoning_content", "")
        content += delta.content or ""
        for call in delta.tool_calls or []:
            if call.index == len(calls):
                assert call.type == "function" and call.id and call.id not in ids
                ids.add(call.id)
                calls.append((call.function.name, ""))
            calls[call.index] = (calls[call.index][0], calls[call.index][1] + call.function.arguments)
    assert (reasoning, content, calls) == whole and chunk.choices[0].finish_reason == choice.finish_reason
    return *whole, choice.finish_reason


def kwargs(**variables):
    return {"extra_body": {"chat_template_kwargs": variables}}


def test_thinking_arrives_apart_and_can_be_turned_off(client):
    assert ask(client, stop="\n<tool") == (THOUGHT, SPEECH, [], "stop")
    assert ask(client, stop="\n<tool", **kwargs(opens_thinking=True)) == (THOUGHT, SPEECH, [], "stop")
    assert ask(client, max_tokens=2) == (THOUGHT + "\n", "", [], "length")
    for off in [kwargs(enable_thinking=False), {"reasoning_effort": "none"}]:
        assert ask(client, stop="\n<tool", **off) == ("", f"\n\n{SPEECH}", [], "stop")


def test_variables_and_tools_reach_the_template(client):
    def length(**parameters):
        reply = client.chat.completions.create(model="tagged", messages=QUESTION, max_tokens=1, **parameters)
        return reply.usage.prompt_tokens

    assert length(**kwargs(signature="12345")) == length() + 5
    assert length(tools=[CLOCK]) == length() + len(f"_tools {json.dumps([CLOCK])}_")
    assert length(tools=[CLOCK], tool_choice="none") == length()


def test_calls_in_qwens_form(client):
    oslo, clock = ("weather", '{"city": "Oslo"}'), ("clock", "{}")
    assert ask(client, tools=[WEATHER, CLOCK]) == (THOUGHT, SPEECH, [oslo, clock], "tool_calls")
    assert ask(client, tools=[WEATHER, CLOCK], parallel_tool_calls=False)[2:] == ([oslo], "tool_calls")
    assert ask(client, tools=[WEATHER])[2:] == ([oslo], "tool_calls")
    assert ask(client, tools=[WEATHER], tool_choice="none")[2:] == ([], "stop")
    assert ask(client, tools=[WEATHER], max_tokens=6)[2:] == ([("weather", '{"city"')], "length")


def test_calls_in_llamas_form(client):
    lima = ("weather", '{"city": "Lima"}')
    assert ask(client, "bare", tools=[WEATHER, CLOCK]) == ("", "", [lima], "tool_calls")
    assert ask(client, "bare", tools=[WEATHER], response_format={"type": "json_object"})[2] == [lima]


@pytest.mark.parametrize("model", ["tagged", "bare"])
def test_a_choice_of_tool_and_a_strict_schema_overrule_the_model(client, model):
    allowed = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [named("dice")]}}
    for parameters in [
        {"tools": [WEATHER, DICE], "tool_choice": named("dice")},
        {"tools": [WEATHER, DICE], "tool_choice": allowed},
        {"tools": [DICE], "tool_choice": "required"},
        {"tools": [tool("weather", {"sides": {"enum": [20]}}, strict=True)]},
    ]:
        _, _, [(name, arguments)], reason = ask(client, model, **parameters)
        assert name == parameters["tools"][-1]["function"]["name"]
        assert (json.loads(arguments), reason) == ({"sides": 20}, "tool_calls")


@pytest.mark.parametrize("model", ["tagged", "bare"])
def test_the_clients_own_helper_gathers_a_call_and_its_result_is_answered(client, model):
    strict = [tool("weather", {"city": {"type": "string"}}, strict=True)]
    with client.chat.completions.stream(model=model, messages=QUESTION, tools=strict) as stream:
        message = stream.get_final_completion().choices[0].message
    [call] = message.tool_calls
    assert call.function.parsed_arguments["city"] in ["Oslo", "Lima"]
    messages = [*QUESTION, message, {"role": "tool", "tool_call_id": call.id, "content": "25"}]
    assert ask(client, model, messages=messages, tools=strict) == ("", "It is warm.", [], "stop")


class Place(pydantic.BaseModel):
    name: str
    sky: Literal["clear", "grey"]


class Forecast(pydantic.BaseModel):
    degrees: int = pydantic.Field(ge=-40, le=50)
    places: list[Place] = pydantic.Field(min_length=1)


def test_a_schema_holds_the_answer_and_not_the_thinking(client):
    reply = client.chat.completions.parse(model="tagged", messages=QUESTION, response_format=Forecast)
    message = reply.choices[0].message
    assert isinstance(message.parsed.places[0], Place) and message.reasoning_content == THOUGHT
    _, content, _, reason = ask(client, response_format={"type": "json_object"})
    assert isinstance(json.loads(content), dict) and reason == "stop"


def test_a_schema_holds_against_noise(client):
    schema = {
        "type": "object",
        "properties": {"id": {"type": "string", "pattern": "^[a-f]{3}$"}, "n": {"enum": [1, "é\n", None]}},
        "required": ["id", "n"],
        "additionalProperties": False,
    }
    response_format = {"type": "json_schema", "json_schema": {"name": "row", "schema": schema}}
    reply = client.completions.create(
        model="bare", prompt="x", n=30, max_tokens=999, extra_body={"response_format": response_format}
    )
    for choice in reply.choices:
        jsonschema.validate(json.loads(choice.text), schema)
    assert len({choice.text for choice in reply.choices}) > 10


def test_an_end_token_can_be_passed_over(client):
    reply = client.completions.create(model="bare", prompt="<|talk|>", extra_body={"ignore_eos": True})
    assert (reply.usage.completion_tokens, reply.choices[0].finish_reason) == (16, "length")


def test_what_cannot_be_enforced_is_refused(client):
    unique = {"name": "set", "schema": {"type": "array", "uniqueItems": True}}
    with pytest.raises(openai.BadRequestError, match="uniqueItems"):
        ask(client, response_format={"type": "json_schema", "json_schema": unique})
    with pytest.raises(openai.BadRequestError, match="'rain', which is not in"):
        ask(client, tools=[WEATHER], tool_choice=named("rain"))

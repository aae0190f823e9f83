"""Tools and turns as /v1/chat/completions has them, with which other APIs' prompts are compared."""

import json

CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
NOTHING = {"type": "object", "properties": {}}
SIDES = {
    "type": "object",
    "properties": {"sides": {"enum": [20]}},
    "required": ["sides"],
    "additionalProperties": False,
}
# The cache is compared by whole pages, so this pushes all that comes before it into one.
QUESTION = "How is the weather? " * 4


def function(name, description, parameters):
    return {"name": name, "description": description, "parameters": parameters}


def chat_tool(*definition):
    return {"type": "function", "function": function(*definition)}


def announcement(*definition):
    return "You can now call this tool: " + json.dumps(function(*definition), separators=(",", ":"))


def turn(role, content, **more):
    return {"role": role, "content": content} | more


def called(content, *calls, **more):
    calls = [
        {"id": id, "function": {"name": name, "arguments": json.dumps(given)}} for id, name, given in calls
    ]
    return turn("assistant", content, tool_calls=calls, **more)


def result(id, content):
    return turn("tool", content, tool_call_id=id)

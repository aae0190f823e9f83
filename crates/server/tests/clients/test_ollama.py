"""Ollama's API, driven by its own client on models that recite a script."""

import json
import math
import shutil
import time
from collections.abc import Callable, Iterator
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any

import httpx
import ollama
import pydantic
import pytest
import scripted
from conftest import KEY, LIBRARY, install_random, serve
from scripted import SPEECH, THOUGHT

Json = dict[str, Any]

AUTHORIZATION = {"Authorization": f"Bearer {KEY}"}
QUESTION = [{"role": "user", "content": "How is the weather?"}]
GREEDY = {"temperature": 0, "num_predict": 200}
BEFORE_CALLS = {"stop": ["\n<tool"]}
EXPECTED = json.loads((LIBRARY / "embedding/expected.json").read_text())
EMBEDDER = "encoders/bert_mean"


def weather(city: str) -> str:
    """Tells the weather."""
    return f"Rain in {city}."


def clock() -> str:
    """Tells the time."""
    return "Noon."


def connect(address: str) -> ollama.Client:
    return ollama.Client(address, headers=AUTHORIZATION)


@pytest.fixture(scope="module")
def client(address: str) -> ollama.Client:
    return connect(address)


@pytest.fixture(scope="module")
def http(address: str) -> Iterator[httpx.Client]:
    """For what the client would not send."""
    with httpx.Client(base_url=f"{address}/api", headers=AUTHORIZATION, timeout=60) as http:
        yield http


def ask(client: ollama.Client, model: str = "tagged", options: Json | None = None, **more: Any) -> tuple:
    """The thinking, the content, the calls and the reason for the end, which a stream must agree with."""

    def parts(lines: list[ollama.ChatResponse]) -> tuple:
        assert [line.done for line in lines] == [False] * (len(lines) - 1) + [True]
        calls = [call.function for line in lines for call in line.message.tool_calls or []]
        return (
            "".join(line.message.thinking or "" for line in lines),
            "".join(line.message.content for line in lines),
            [(call.name, call.arguments) for call in calls],
            lines[-1].done_reason,
        )

    more = {"messages": QUESTION, "options": GREEDY | (options or {})} | more
    whole = parts([client.chat(model, **more)])
    assert parts(list(client.chat(model, stream=True, **more))) == whole
    return whole


def refusal(call: Callable[[], object], status: int = 400) -> str:
    with pytest.raises(ollama.ResponseError) as caught:
        call()
    assert caught.value.status_code == status
    return caught.value.error


def test_thinking_arrives_apart_and_can_be_turned_off(client: ollama.Client) -> None:
    for think in [None, True, "low", "high"]:
        assert ask(client, options=BEFORE_CALLS, think=think) == (THOUGHT, SPEECH, [], "stop")
    assert ask(client, options=BEFORE_CALLS, think=False) == ("", f"\n\n{SPEECH}", [], "stop")
    assert ask(client, options={"num_predict": 2}) == (THOUGHT + "\n", "", [], "length")
    assert "'think'" in refusal(lambda: client.chat("tagged", QUESTION, think="harder"))
    assert "'think'" in refusal(lambda: client.generate("tagged", "a", raw=True, think=True))


def test_an_agent_calls_tools_and_goes_on_from_their_results(client: ollama.Client) -> None:
    tools, calls = [weather, clock], [("weather", {"city": "Oslo"}), ("clock", {})]
    assert ask(client, tools=tools) == (THOUGHT, SPEECH, calls, "stop")
    assert ask(client, "bare", tools=[weather]) == ("", "", [("weather", {"city": "Lima"})], "stop")
    # A call that was cut off must not be run.
    assert ask(client, tools=tools, options={"num_predict": 6})[2:] == ([], "length")

    message = client.chat("tagged", QUESTION, tools=tools, options=GREEDY).message
    results = [{"role": "tool", "tool_name": "weather", "content": weather("Oslo")}, {"role": "tool"}]
    assert ask(client, tools=tools, messages=[*QUESTION, message, *results]) == (
        "",
        "It is warm.",
        [],
        "stop",
    )


@pytest.mark.parametrize(
    ("ids", "results"),
    [
        ([None, None], {"rain": {}, "noon": {}}),
        ([None, None], {"noon": {"tool_name": "clock"}, "rain": {"tool_name": "weather"}}),
        ([None, None], {"rain": {"tool_call_id": "lost"}, "noon": {"tool_call_id": "gone"}}),
        (["a", "b"], {"noon": {"tool_call_id": "b"}, "rain": {"tool_call_id": "a"}}),
    ],
)
def test_a_result_finds_its_call_by_id_or_name_or_order(
    agents_address: str, assert_was_prompt: Callable, salt: Json, ids: list, results: dict[str, Json]
) -> None:
    def conversation(thinking: str, results: dict[str, Json]) -> list[Json]:
        functions = [{"name": "weather", "arguments": {"city": "Oslo"}}, {"name": "clock", "arguments": {}}]
        calls = [{"id": id, "function": function} for id, function in zip(ids, functions, strict=True)]
        turn = {"role": "assistant", thinking: "Hm.", "content": "Wait.", "tool_calls": calls}
        # Each is longer than a page, so that the cache tells whether they are in the same order.
        return [
            *QUESTION,
            turn,
            *({"role": "tool", "content": text * 20} | it for text, it in results.items()),
        ]

    body = {
        "model": "tagged",
        "messages": conversation("thinking", results),
        "options": salt,
        "stream": False,
    }
    reply = httpx.post(f"{agents_address}/api/chat", json=body, headers=AUTHORIZATION).json()
    assert_was_prompt(reply["prompt_eval_count"], conversation("reasoning_content", {"rain": {}, "noon": {}}))


def test_a_last_message_of_the_assistants_is_continued(client: ollama.Client) -> None:
    begun = [*QUESTION, {"role": "assistant", "content": "It is "}]
    assert ask(client, "bare", messages=begun) == ("", "warm.", [], "stop")
    assert ask(client, "bare", messages=begun, tools=[weather]) == ("", "warm.", [], "stop")
    assert "'format'" in refusal(lambda: client.chat("bare", begun, format="json"))


def test_a_format_holds_the_content(client: ollama.Client) -> None:
    class Forecast(pydantic.BaseModel):
        degrees: int
        is_dry: bool

    thinking, content, _, reason = ask(client, format=Forecast.model_json_schema())
    assert Forecast.model_validate_json(content) and (thinking, reason) == (THOUGHT, "stop")
    assert isinstance(json.loads(ask(client, format="json")[1]), dict)
    assert ask(client, format="json", messages=[*QUESTION, {"role": "assistant"}]) == ask(
        client, format="json"
    )
    assert ask(client, format="") == ask(client)
    assert "'format'" in refusal(lambda: client.chat("tagged", QUESTION, format={"type": "colour"}))


def test_generate_takes_a_system_message_a_context_or_a_raw_prompt(client: ollama.Client) -> None:
    options = GREEDY | BEFORE_CALLS
    first = client.generate("tagged", "One?", system="Be brief.", options=options)
    assert (first.thinking, first.response, first.done_reason) == (THOUGHT, SPEECH, "stop")
    lines = list(client.generate("tagged", "Two?", context=first.context, options=options, stream=True))
    assert "".join(line.response for line in lines) == SPEECH
    turns = [("system", "Be brief."), ("user", "One?"), ("assistant", SPEECH), ("user", "Two?")]
    chat = client.chat("tagged", [{"role": role, "content": text} for role, text in turns], options=options)
    assert lines[-1].prompt_eval_count == chat.prompt_eval_count > first.prompt_eval_count

    raw = client.generate("tagged", "<|talk|>", raw=True, options=GREEDY)
    assert (raw.response, raw.prompt_eval_count, raw.eval_count, raw.context) == ("It is warm.", 1, 3, None)
    for name, value in [
        ("context", [1, 2]),
        ("suffix", "}"),
        ("template", "{{ .Prompt }}"),
        ("images", [b"a"]),
    ]:
        assert f"'{name}'" in refusal(lambda more={name: value}: client.generate("tagged", "a", **more))
    assert "'raw'" in refusal(lambda: client.generate("tagged", "a", raw=True, system="b"))
    picture = [QUESTION[0] | {"images": [b"a"]}]
    assert "'messages[0].images'" in refusal(lambda: client.chat("tagged", picture))


def test_options_draw_the_tokens_that_openais_parameters_do(
    client: ollama.Client, http: httpx.Client
) -> None:
    def drawn(**options: Any) -> str:
        return client.generate("random", "abc", raw=True, options={"num_predict": 24} | options).response

    settings = {"seed": 7, "temperature": 1.5, "top_k": 20, "top_p": 0.95, "min_p": 0.01}
    penalties = {"repeat_penalty": 3.0, "presence_penalty": 1.5, "frequency_penalty": 1.5}
    for given in [settings, settings | penalties]:
        body = {"model": "random", "prompt": "abc", "max_tokens": 24} | given
        assert (
            drawn(**given)
            == http.post(http.base_url.join("/v1/completions"), json=body).json()["choices"][0]["text"]
        )
    assert (
        drawn(**settings, **penalties, repeat_last_n=0) == drawn(**settings) != drawn(**settings, **penalties)
    )
    assert drawn(seed=-1, temperature=2) != drawn(seed=-1, temperature=2)
    neutral = {"mirostat": 0, "mirostat_tau": 5.0, "tfs_z": 1.0, "typical_p": 1, "num_ctx": 256}
    assert drawn(**settings, **neutral, num_gpu=99, num_thread=8, use_mmap=False) == drawn(**settings)

    for endless in [-1, -2]:
        reply = client.generate("random", "abc", raw=True, options={"num_predict": endless})
        assert reply.prompt_eval_count + reply.eval_count >= 256 and reply.done_reason == "length"
    for name, value in [
        ("mirostat", 2),
        ("typical_p", 0.7),
        ("tfs_z", 0.9),
        ("repeat_last_n", 64),
        ("num_ctx", 257),
    ]:
        assert f"'options.{name}'" in refusal(lambda more={name: value}: drawn(**penalties, **more))


def test_the_last_line_counts_tokens_and_times(http: httpx.Client, salt: Json) -> None:
    messages = [{"role": "user", "content": "w" * 200}]
    body = {"model": "tagged:latest", "messages": messages, "options": GREEDY | salt}
    streamed = http.post("/chat", json=body)
    assert streamed.headers["content-type"] == "application/x-ndjson"
    cold, warm = (
        json.loads(streamed.text.splitlines()[-1]),
        http.post("/chat", json=body | {"stream": False}).json(),
    )
    assert cold["message"] == {"role": "assistant", "content": ""} and cold["prompt_eval_cached_count"] == 0
    assert warm["prompt_eval_cached_count"] >= 192
    for line in [cold, warm]:
        assert (line["prompt_eval_count"], line["eval_count"]) == (208, len(scripted.SCRIPTS[0]) - 1)
        assert line["total_duration"] > line["load_duration"] + line["prompt_eval_duration"] > 0
        assert line["eval_duration"] > 0 and line["model"] == "tagged:latest" and line["device"]["id"]
        assert abs(datetime.fromisoformat(line["created_at"]) - datetime.now(UTC)) < timedelta(minutes=10)


def test_log_probabilities_are_those_of_openais_route(client: ollama.Client, http: httpx.Client) -> None:
    asked = {"model": "random:latest", "messages": QUESTION, "logprobs": True, "top_logprobs": 3}
    body = asked | {"temperature": 0, "max_tokens": 5}
    expected = http.post(http.base_url.join("/v1/chat/completions"), json=body).json()["choices"][0][
        "logprobs"
    ]
    options = {"temperature": 0, "num_predict": 5}
    for lines in [
        [client.chat(**asked, options=options)],
        client.chat(**asked, options=options, stream=True),
    ]:
        found = [scored for line in lines for scored in line.logprobs or []]
        for scored, same in zip(found, expected["content"], strict=True):
            assert (scored.token, scored.logprob) == (same["token"], pytest.approx(same["logprob"], abs=0.02))
            assert len(scored.top_logprobs) == 3 and scored.top_logprobs[0].token == scored.token


def test_an_overlong_prompt_is_an_error_and_is_never_cut(http: httpx.Client) -> None:
    for route, prompt in [("/chat", {"messages": QUESTION * 20}), ("/generate", {"prompt": "a" * 300})]:
        reply = http.post(route, json={"model": "random", "truncate": True, "shift": True} | prompt)
        assert reply.status_code == 400 and "256" in reply.json()["error"]


def test_vectors_are_those_of_sentence_transformers(client: ollama.Client) -> None:
    texts, vectors = EXPECTED["texts"], EXPECTED["bert_mean"]["vectors"]
    reply = client.embed(EMBEDDER, texts, truncate=True, options={"temperature": 0, "num_ctx": None})
    for found, vector in zip(reply.embeddings, vectors, strict=True):
        assert found == pytest.approx([value / math.hypot(*vector) for value in vector], abs=2e-3)
    assert reply.prompt_eval_count == sum(min(length, 40) for length in EXPECTED["bert_mean"]["lengths"])
    assert len(client.embed(EMBEDDER, texts[0], dimensions=8).embeddings[0]) == 8
    assert client.embeddings(EMBEDDER, texts[0]).embedding == pytest.approx(vectors[0], abs=1e-2)
    assert client.embed(EMBEDDER, "").embeddings == client.embeddings(EMBEDDER, "").embedding == []
    assert "--truncate" in refusal(lambda: client.embed(EMBEDDER, texts))
    assert "made to generate" in refusal(lambda: client.embed("random", "a"))
    assert "made to embed" in refusal(lambda: client.chat(EMBEDDER, QUESTION))


@pytest.fixture
def fresh(models: Path, tmp_path: Path) -> Iterator[ollama.Client]:
    """A new server of a folder, and of a model with no template that is loaded at the start."""
    install_random(tmp_path / "base")
    (tmp_path / "base/tokenizer_config.json").write_text("{}")
    shutil.copytree(models, tmp_path / "folder")
    with serve(tmp_path / "folder", tmp_path / "base", "--idle", "3600") as (_, address):
        yield connect(address)


def loaded(client: ollama.Client) -> dict[str, ollama.ProcessResponse.Model]:
    return {Path(model.model).name: model for model in client.ps().models}


def test_models_are_listed_and_shown_without_being_loaded(fresh: ollama.Client, tmp_path: Path) -> None:
    base, listed = str(tmp_path / "base"), {model.model: model for model in fresh.list().models}
    assert set(listed) == {f"{name}:latest" for name in ["bare", "random", "tagged", EMBEDDER, base]}
    assert len({model.digest for model in listed.values()}) == len(listed)
    tagged = listed["tagged:latest"]
    assert (tagged.details.family, tagged.details.format) == ("llama", "safetensors")
    assert tagged.size == pytest.approx(
        (tmp_path / "folder/tagged/model.safetensors").stat().st_size, rel=0.05
    )
    for name, capabilities, key, context in [
        ("tagged", ["completion", "tools", "thinking"], "llama.context_length", 2048),
        (base, ["completion"], "llama.context_length", 256),
        (EMBEDDER, ["embedding"], "bert.context_length", 40),
    ]:
        shown = fresh.show(name)
        assert (shown.capabilities, shown.modelinfo[key]) == (capabilities, context)
    assert "enable_thinking" in fresh.show("tagged").template
    assert list(loaded(fresh)) == ["base:latest"]

    # With no template, a prompt is continued as it is.
    plain, raw = (fresh.generate(base, "abc", raw=raw, options=GREEDY) for raw in [False, True])
    assert plain.response == raw.response != ""
    assert "'think'" in refusal(lambda: fresh.generate(base, "abc", think=True))


def test_keep_alive_says_how_long_a_model_stays(fresh: ollama.Client, tmp_path: Path) -> None:
    def minutes_left() -> float:
        return (loaded(fresh)["tagged:latest"].expires_at - datetime.now(UTC)).total_seconds() / 60

    assert fresh.chat("tagged").done_reason == "load" and minutes_left() == pytest.approx(60, abs=5)
    assert loaded(fresh)["tagged:latest"].context_length == 2048
    assert [line.done_reason for line in fresh.generate("tagged", keep_alive="1h30m", stream=True)] == [
        "load"
    ]
    assert minutes_left() == pytest.approx(90, abs=5)
    assert fresh.chat("tagged", QUESTION, keep_alive=-1).done and minutes_left() > 1e6
    assert fresh.generate("tagged", keep_alive=0).done_reason == "unload"
    assert list(loaded(fresh)) == ["base:latest"]

    assert fresh.chat("bare", QUESTION, keep_alive=0).message.content
    assert fresh.embed(EMBEDDER, "a", keep_alive="1ms").embeddings
    assert any(list(loaded(fresh)) == ["base:latest"] or time.sleep(0.05) for _ in range(600))
    assert "stays loaded" in refusal(lambda: fresh.generate(str(tmp_path / "base"), keep_alive=0))


def test_models_cannot_be_managed(client: ollama.Client, http: httpx.Client) -> None:
    assert client.pull("tagged").status == next(client.pull("tagged:latest", stream=True)).status == "success"
    assert "surefoot serve" in refusal(lambda: client.pull("llama3"), 404)
    assert "'tagged'" in refusal(lambda: client.chat("llama3", QUESTION), 404)
    for call in [client.delete, client.push, client.create, lambda name: client.copy(name, "other")]:
        assert "surefoot serve" in refusal(lambda call=call: call("tagged"), 501)
    assert [int(part) for part in http.get("/version").json()["version"].split(".")] >= [0, 6, 4]


def test_every_route_is_behind_the_key_and_the_origin(address: str, http: httpx.Client) -> None:
    posted = ["chat", "generate", "embed", "embeddings", "show", "pull", "create", "copy", "push", "blobs/a"]
    for method, route in [
        *(("POST", it) for it in posted),
        *(("GET", it) for it in ["tags", "ps", "version"]),
    ]:
        keyless = httpx.request(method, f"{address}/api/{route}", json={"model": "tagged"})
        foreign = http.request(
            method, route, json={"model": "tagged"}, headers={"Origin": "http://localhost:1"}
        )
        assert (keyless.status_code, foreign.status_code) == (401, 403)
        assert "key" in keyless.json()["error"] and "--allow-origin" in foreign.json()["error"]


def test_what_is_not_known_is_named_in_a_header(http: httpx.Client) -> None:
    options = {"num_predict": 1, "novelty": 1, "num_gpu": 1}
    body = {"model": "tagged", "messages": [QUESTION[0] | {"mood": "calm"}], "options": options, "later": 1}
    assert (
        http.post("/chat", json=body).headers["surefoot-ignored"] == "later, messages[].mood, options.novelty"
    )


SHARED = {"model": "tagged", "stream": False, "keep_alive": "5m", "think": True, "format": "json"}
SHARED |= {"logprobs": True, "top_logprobs": 1, "truncate": False, "shift": False, "template": ""}
OPTIONS = {
    "temperature": 0.5,
    "top_k": 1,
    "top_p": 0.5,
    "min_p": 0.5,
    "seed": 1,
    "stop": ["zz"],
    "num_predict": 1,
}
OPTIONS |= {"repeat_penalty": 1.0, "presence_penalty": 0.0, "frequency_penalty": 0.0, "repeat_last_n": -1}
OPTIONS |= {"num_ctx": 8, "mirostat": 0, "tfs_z": 1, "typical_p": 1, "penalize_newline": True}
CALL = {"id": "a", "function": {"name": "clock", "arguments": {}}}
MESSAGES = [
    {"role": "user", "content": "a", "images": []},
    {"role": "assistant", "thinking": "b", "tool_calls": [CALL]},
    {"role": "tool", "content": "c", "tool_name": "clock", "tool_call_id": "a"},
]
TOOLS = [{"type": "function", "function": {"name": "clock", "parameters": {}}}]
REQUESTS = {
    "/chat": SHARED | {"options": OPTIONS, "messages": MESSAGES, "tools": TOOLS},
    "/generate": SHARED
    | {
        "options": OPTIONS,
        "prompt": "a",
        "system": "b",
        "suffix": "",
        "raw": False,
        "context": [],
        "images": [],
    },
    "/embed": {"model": EMBEDDER, "input": ["a"], "truncate": True, "dimensions": 4, "options": {}},
    "/embeddings": {"model": EMBEDDER, "prompt": "a", "keep_alive": 300},
    "/show": {"model": "tagged"},
}


def places(value: Any, path: str = "") -> Iterator[tuple[str, Any, Any]]:
    """The path of each value within `value`, what holds it, and its key there."""
    items = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else []
    for key, item in items:
        inner = f"{path}.{key}".lstrip(".") if isinstance(key, str) else f"{path}[{key}]"
        yield inner, value, key
        yield from places(item, inner)


@pytest.mark.parametrize("route", REQUESTS)
def test_a_wrong_value_anywhere_is_refused_by_name(http: httpx.Client, route: str) -> None:
    body = json.loads(json.dumps(REQUESTS[route]))
    for path, holder, key in list(places(body)):
        right = holder[key]
        for wrong in [[[1.5]], None, True, -7, 1e300, 2**63, "", "\0é", {}, {"a": 1}]:
            holder[key] = wrong
            reply = http.post(route, json=body)
            assert reply.status_code in (200, 400, 404), (path, wrong, reply.text)
            # No field takes the first. A list of strings is named as a whole.
            if wrong == [[1.5]] or reply.status_code != 200 and wrong:
                assert reply.status_code != 200, (path, wrong)
                assert path.removesuffix("[0]") in reply.json()["error"], (path, wrong, reply.text)
        holder[key] = right
    assert http.post(route, json=body).status_code == 200

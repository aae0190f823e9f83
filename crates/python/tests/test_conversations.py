"""Thinking, tools and log probabilities. The scripted model recites what the Rust library's tests expect."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import surefoot
from conftest import LIBRARY, MODELS, python

QUESTION = [{"role": "user", "content": "How is the weather?"}]
THOUGHT, SPEECH, OSLO = "Let me see.", "I will look, señor.", ("weather", '{"city": "Oslo"}')
TOOLS = [
    {"type": "function", "function": {"name": "weather", "parameters": {"properties": {"city": {}}}}},
    {"type": "function", "function": {"name": "clock"}},
]


@pytest.fixture(scope="module")
def scripted():
    return surefoot.load(LIBRARY / "scripted", "cpu")


def calls(reply):
    return [(call.name, call.arguments) for call in reply.tool_calls]


def test_calls_are_read_and_their_results_are_answered(scripted):
    reply = scripted.chat(QUESTION, tools=TOOLS)
    assert (reply.reasoning, reply.answer, calls(reply)) == (THOUGHT, SPEECH, [OSLO, ("clock", "{}")])
    result = {"role": "tool", "tool_call_id": reply.tool_calls[0].id, "content": "20 degrees"}
    answer = scripted.chat([*QUESTION, reply.message, result], tools=TOOLS)
    assert answer.text == "It is warm." and OSLO[1] in scripted.detokenize(answer.prompt_tokens)


def test_the_caller_can_overrule_the_models_choice_of_tools(scripted):
    for settings, expected in [
        ({"parallel_tool_calls": False}, [OSLO]),
        ({"tool_choice": "none"}, []),
        ({"tool_choice": {"name": "clock"}}, [("clock", "{}")]),
        ({"tool_choice": TOOLS[1]}, [("clock", "{}")]),
        (
            {"tool_choice": "required", "allowed_tools": ["clock"], "parallel_tool_calls": False},
            [("clock", "{}")],
        ),
    ]:
        assert calls(scripted.chat(QUESTION, tools=TOOLS, max_tokens=200, **settings)) == expected


def test_events_add_up_to_the_reply(scripted):
    stream = scripted.stream(QUESTION, tools=TOOLS, logprobs=1)
    events, reply = list(stream.events()), stream.result()

    def text(kind, index=None):
        return "".join(it.text for it in events if (it.kind, it.index) == (kind, index))

    assert (text("reasoning"), text("answer"), text("tool_arguments", 0)) == (THOUGHT, SPEECH, OSLO[1])
    begun = [(it.id, it.name) for it in events if it.kind == "tool_call"]
    assert begun == [(call.id, call.name) for call in reply.tool_calls] and len(begun) == 2
    assert [it.logprob for it in events if it.kind == "logprob"] == reply.logprobs
    assert (reply.logprobs[-1].bytes, events[-1].finish_reason) == (b"<|end|>", "stop")


def test_settings_reach_the_model(scripted):
    def ask(**settings):
        return scripted.chat(QUESTION, max_tokens=30, **settings)

    assert ask(reasoning_effort="none").reasoning is None
    signed = ask(template_arguments={"signature": "12345"})
    assert len(signed.prompt_tokens) == len(ask().prompt_tokens) + 5
    held = ask(answer_schema={"const": 7})
    assert (held.reasoning, held.answer) == (THOUGHT, "7")
    assert len(ask().tokens) < len(ask(ignore_eos=True).tokens) == 30
    assert [ask(cache_salt=salt).cached_tokens > 0 for salt in "aba"] == [False, False, True]


def test_a_level_of_thinking_reaches_the_template(tiny: Path, tmp_path: Path) -> None:
    (tmp_path / "levels.jinja").write_text("{{ messages[0].content }} {{ reasoning_effort }}")
    model = surefoot.load(tiny, "cpu", chat_template=tmp_path / "levels.jinja")
    assert model.chat_abilities() == surefoot.ChatAbilities(True, can_skip_thinking=False, has_tools=False)
    assert model.detokenize(model.generate("a", think="low", max_tokens=1).prompt_tokens) == "a low"
    assert (
        model.detokenize(model.generate("a", reasoning_effort="max", max_tokens=1).prompt_tokens) == "a high"
    )


def test_a_reply_is_continued_and_names_its_stop_string(scripted: surefoot.Model) -> None:
    whole = scripted.chat(QUESTION, think=False, stop=["?", "look"])
    assert (whole.answer.strip(), whole.stop_string) == ("I will", "look")
    begun = [*QUESTION, {"role": "assistant", "content": "So"}]
    reply = scripted.chat(begun, continue_reply=True, max_tokens=1)
    assert scripted.detokenize(reply.prompt_tokens).endswith("assistant So") and reply.stop_string is None


def test_tools_are_described_to_a_model_whose_template_has_none(scripted: surefoot.Model) -> None:
    plain = surefoot.load(LIBRARY / "scripted", "cpu", chat_template=LIBRARY / "forgetful.jinja")
    reply = plain.chat(QUESTION, tools=TOOLS, max_tokens=1)
    assert reply.has_described_tools and json.dumps(TOOLS[1]) in plain.detokenize(reply.prompt_tokens)
    assert not scripted.chat(QUESTION, tools=TOOLS).has_described_tools


def test_a_prefix_outlives_its_process(tiny: Path, tmp_path: Path) -> None:
    code = f"""
        import ctypes
        model = surefoot.load({str(tiny)!r}, "cpu", prompt_cache={str(tmp_path / "cache")!r},
                              prompt_cache_size=10**8, host_cache=10**7)
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(model))  # It is never freed.
        cached = model.generate("abc" * 1000, max_tokens=1).cached_tokens
    """
    python(code + "    assert cached == 0")
    python(code + "    assert cached > 2900, cached")


@pytest.mark.parametrize(
    ("adapter", "folder"), [(None, MODELS / "llama_3"), (0, LIBRARY / "adapters/llama_3")]
)
def test_log_probabilities_are_those_of_transformers(tiny, adapter, folder):
    model = surefoot.load(tiny, "cpu", adapters=[LIBRARY / "adapters/llama_3"], cache=512, context=256)
    tokens = json.loads((MODELS / "tokens.json").read_text())[:9]
    logits = np.fromfile(folder / "logits.f32", "<f4").reshape(-1, 67)[:8]
    expected = logits - np.log(np.exp(logits).sum(1, keepdims=True))
    first, *rest = model.logprobs(tokens, top=1, adapter=adapter)
    assert np.isnan(first.logprob)
    assert [it.logprob for it in rest] == pytest.approx(expected[range(8), tokens[1:]], abs=0.1)
    assert [it.top[0].logprob for it in rest] == pytest.approx(expected.max(1), abs=0.1)

    reply = model.generate("a", raw=True, max_tokens=1, logprobs=2, logit_bias={5: 100}, adapter=adapter)
    scored = model.logprobs([*reply.prompt_tokens, 5], adapter=adapter)[-1]
    (drawn,) = reply.logprobs
    assert (drawn.text, len(drawn.top), drawn.logprob) == ("c", 2, pytest.approx(scored.logprob, abs=0.01))


def test_mistakes_are_named_as_python_spells_them(scripted, tiny):
    for words, mistake in [
        ("tool.function.name", lambda: scripted.chat(QUESTION, tools=[{"function": {}}])),
        ("auto, none or required", lambda: scripted.chat(QUESTION, tools=TOOLS, tool_choice="clock")),
        ("both json_schema and", lambda: scripted.chat(QUESTION, json_schema={}, answer_schema={})),
        ("no such level", lambda: scripted.chat(QUESTION, think="hard")),
        ("cannot use batch_tokens=", lambda: surefoot.load(tiny, "cpu", batch_tokens=9)),
    ]:
        with pytest.raises(surefoot.UsageError, match=words):
            mistake()


@pytest.mark.parametrize("name", ["qwen3_5", "gemma3"])
def test_hybrid_and_windowed_models_reuse_long_prompts(name: str, tmp_path: Path) -> None:
    for file in [MODELS / name / "model.safetensors", *LIBRARY.glob("tokenizer*.json")]:
        shutil.copy(file, tmp_path)
    config = json.loads((MODELS / name / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"max_position_embeddings": 4096}))
    model = surefoot.load(tmp_path, "cpu", chat_template=LIBRARY / "forgetful.jinja")

    def share(*messages: dict[str, str]) -> float:
        reply = model.chat(list(messages), max_tokens=2)
        return reply.cached_tokens / len(reply.prompt_tokens)

    system, query = {"role": "system", "content": "abc" * 500}, {"role": "user", "content": "de" * 200}
    step = [
        {"role": "assistant", "content": "Go", "reasoning_content": "fg" * 200},
        {"role": "assistant", "content": "Warm"},
    ]
    answer, other = {"role": "assistant", "content": "Done"}, {"role": "user", "content": "Why?"}
    assert share(system, query, *step) == 0
    assert share(system, query, *step, answer, other) > 0.9
    assert share(system, query, *step, answer, other, answer, other) > 0.9
    assert share(system, other) > 0.9

"""The parameters that chats and completions share, against transformers' logits for a random model."""

import array
import json
import math
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from conftest import DECODERS, LIBRARY

TOKENS = json.loads((DECODERS / "tokens.json").read_text())
NAMES = list(json.loads((LIBRARY / "tokenizer.json").read_text())["model"]["vocab"])
LOGITS = array.array("f", (DECODERS / "llama_3/logits.f32").read_bytes())
HELLO = [{"role": "user", "content": "Hello"}]


def expected_logprobs(position):
    row = LOGITS[position * len(NAMES) : (position + 1) * len(NAMES)]
    total = math.log(sum(map(math.exp, row)))
    return {name: logit - total for name, logit in zip(NAMES, row, strict=True)}


def say(client, **parameters):
    parameters = {"messages": HELLO, "max_completion_tokens": 40} | parameters
    return client.chat.completions.create(model="random", **parameters)


def text(client, **parameters):
    return say(client, **parameters).choices[0].message.content


def test_a_chat_has_its_usage_and_its_device(client):
    reply = say(client, user="somebody", store=False, metadata={"a": "b"})
    prompt = len("_u:Hello\n_a:")
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (prompt, 40)
    assert (reply.usage.total_tokens, reply.choices[0].finish_reason) == (prompt + 40, "length")
    assert reply.model == "random" and reply.passed_over == []
    assert reply.device == client.models.retrieve("random").device and reply.device["id"]


def test_a_stream_adds_up_to_the_same_choices_and_ends_with_usage(client):
    parameters = {"n": 3, "seed": -5, "temperature": 2, "logprobs": True}
    whole = say(client, **parameters)
    *chunks, last = say(client, stream=True, stream_options={"include_usage": True}, **parameters)
    assert last.choices == []
    assert (last.usage.prompt_tokens, last.usage.completion_tokens) == (whole.usage.prompt_tokens, 120)
    assert len({chunk.id for chunk in [*chunks, last]}) == 1 and all(it.usage is None for it in chunks)
    for choice in whole.choices:
        own = [chunk for chunk in chunks if chunk.choices[0].index == choice.index]
        parts = [chunk.choices[0] for chunk in own]
        assert parts[0].delta.role == "assistant" and own[0].device == own[-1].device == whole.device
        assert "".join(part.delta.content or "" for part in parts) == choice.message.content
        assert [part.finish_reason for part in parts] == [None] * (len(parts) - 1) + ["length"]
        streamed = [token.token for part in parts[1:] for token in part.logprobs.content]
        assert streamed == [token.token for token in choice.logprobs.content]
    assert len({choice.message.content for choice in whole.choices}) == 3


def test_only_a_seed_or_a_cut_off_repeats_a_reply(client):
    greedy = text(client, temperature=0)
    assert text(client, temperature=2) != text(client, temperature=2)
    assert text(client, temperature=2, seed=1) == text(client, temperature=2, seed=1) != greedy
    for cut_off in [{"top_p": 0}, {"top_k": 1}, {"min_p": 1}]:
        assert text(client, temperature=2, extra_body=cut_off) == greedy


def test_a_stop_string_never_shows(client):
    whole = text(client, seed=3, temperature=2)
    stop = whole[20:24]
    before = whole[: whole.index(stop)]
    choice = say(client, seed=3, temperature=2, stop=stop).choices[0]
    assert (choice.message.content, choice.finish_reason) == (before, "stop")
    chunks = say(client, seed=3, temperature=2, stop=["never this", stop], stream=True)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == before


def test_parts_and_the_developer_role_make_the_same_prompt(client):
    plain = [{"role": "system", "content": "Be\nbrief."}, *HELLO]
    parts = [{"type": "text", "text": "Be"}, {"type": "text", "text": "brief."}]
    other = [{"role": "developer", "content": parts}, *HELLO]
    assert (
        text(client, messages=plain, seed=1) == text(client, messages=other, seed=1) != text(client, seed=1)
    )


def test_logprobs_of_a_prompt_and_of_its_next_token_are_those_of_transformers(client):
    reply = client.completions.with_raw_response.create(
        model="random", prompt=TOKENS, echo=True, logprobs=3, max_tokens=1, temperature=2
    )
    # OpenAI's own first entries are null too, which its published types leave out.
    choice = json.loads(reply.text)["choices"][0]
    found = choice["logprobs"]
    assert found["tokens"][:-1] == [NAMES[token] for token in TOKENS]
    assert found["token_logprobs"][0] is None and found["top_logprobs"][0] is None
    for at in range(1, len(TOKENS) + 1):
        expected, top = expected_logprobs(at - 1), found["top_logprobs"][at]
        assert found["token_logprobs"][at] == pytest.approx(expected[found["tokens"][at]], abs=0.15)
        assert top == pytest.approx({name: expected[name] for name in top}, abs=0.15)
        assert sorted(top.values())[-3:] == pytest.approx(sorted(expected.values())[-3:], abs=0.15)
        assert len(found["tokens"][at]) > 1 or choice["text"][found["text_offset"][at]] == found["tokens"][at]


def test_penalties_and_biases_move_the_logits_as_openai_defines(client):
    biases = {"e": 1.5, "t": -1.0}
    logit_bias = {NAMES.index(name): bias for name, bias in biases.items()}
    parameters = {"presence_penalty": 0.6, "frequency_penalty": 0.3, "logit_bias": logit_bias}
    reply = say(client, temperature=0, logprobs=True, top_logprobs=20, **parameters)
    drawn = []
    for token in reply.choices[0].logprobs.content:
        assert len(token.top_logprobs) == 20 and bytes(token.bytes).decode() == token.token
        moved = {}
        for other in [*token.top_logprobs, token]:
            count = drawn.count(other.token)
            moved[other.token] = other.logprob + biases.get(other.token, 0) - 0.6 * (count > 0) - 0.3 * count
        assert moved[token.token] == pytest.approx(max(moved.values()), abs=1e-3)
        drawn.append(token.token)
    greedy = text(client, temperature=0)
    assert reply.choices[0].message.content != greedy
    assert text(client, temperature=0, extra_body={"repetition_penalty": 5}) != greedy
    assert text(client, logit_bias={NAMES.index("é"): 100}) == "é" * 40


def test_completions_take_many_prompts_and_keep_their_order(client):
    def complete(prompt, **parameters):
        return client.completions.create(model="random", prompt=prompt, temperature=0, **parameters)

    alone = [complete(prompt).choices[0].text for prompt in ["one", "three"]]
    both = complete(["one", "three"], n=2)
    assert [(it.index, it.text) for it in both.choices] == list(enumerate([alone[0]] * 2 + [alone[1]] * 2))
    assert (both.usage.prompt_tokens, both.usage.completion_tokens) == (8, 4 * 16)
    assert (
        complete([[NAMES.index(letter) for letter in "one"]], echo=True).choices[0].text == "one" + alone[0]
    )
    # The client's types have no null for a chunk's finish_reason, although OpenAI sends it.
    lenient = openai.OpenAI(base_url=client.base_url, api_key=client.api_key)
    chunks = lenient.completions.create(model="random", prompt="one", temperature=0, echo=True, stream=True)
    assert "".join(chunk.choices[0].text for chunk in chunks) == "one" + alone[0]


def test_a_request_draws_transformers_token_alone_and_among_others(client):
    def complete(length):
        reply = client.completions.create(
            model="random", prompt=TOKENS[:length], temperature=0, max_tokens=60, logprobs=0
        )
        return reply.choices[0].logprobs.tokens

    lengths = range(8, 136, 4)
    with ThreadPoolExecutor(len(lengths)) as pool:
        together = list(pool.map(complete, lengths))
    assert together == [complete(length) for length in lengths]
    for length, tokens in zip(lengths, together, strict=True):
        expected = expected_logprobs(length - 1)
        assert expected[tokens[0]] > max(expected.values()) - 0.1


def test_a_prefix_is_reused_by_another_request(client):
    def cached(question):
        messages = [
            {"role": "system", "content": "Mind the gap. " * 10},
            {"role": "user", "content": question},
        ]
        return say(client, messages=messages).usage.prompt_tokens_details.cached_tokens

    assert cached("Why?") < 10 and cached("How?") >= 128

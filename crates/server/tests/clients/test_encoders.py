"""Embeddings, reranking and tokenizing, against what sentence-transformers gives for random models."""

import json
import math
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import httpx
import openai
import pytest
from conftest import KEY, LIBRARY, install_random, serve

EXPECTED = json.loads((LIBRARY / "embedding/expected.json").read_text())
TEXTS, MEAN = EXPECTED["texts"], EXPECTED["bert_mean"]


def unit(vector):
    return [value / math.hypot(*vector) for value in vector]


def embed(client, texts, **parameters):
    return client.embeddings.create(model="encoders/bert_mean", input=texts, **parameters)


@pytest.fixture(scope="module")
def client(client):
    """The client asks for base64 by itself, although its own types have no such embedding."""
    return openai.OpenAI(base_url=client.base_url, api_key=client.api_key, max_retries=0)


@pytest.mark.parametrize("encoding", [{}, {"encoding_format": "float"}])
def test_vectors_are_those_of_sentence_transformers(client, encoding):
    reply = embed(client, TEXTS, extra_body={"truncate": True}, **encoding)
    assert [item.index for item in reply.data] == list(range(len(TEXTS)))
    for item, expected in zip(reply.data, MEAN["vectors"], strict=True):
        assert item.embedding == pytest.approx(unit(expected), abs=2e-3)
    read = sum(min(length, MEAN["max_tokens"]) for length in MEAN["lengths"])
    assert (reply.usage.prompt_tokens, reply.usage.truncated_tokens) == (read, sum(MEAN["lengths"]) - read)
    assert reply.device["id"]


def test_base64_dimensions_and_token_ids(client):
    assert isinstance(embed(client, TEXTS[0], encoding_format="base64").data[0].embedding, str)
    short = embed(client, TEXTS[0], dimensions=8).data[0].embedding
    assert short == pytest.approx(unit(MEAN["vectors"][0][:8]), abs=4e-3)
    ids = json.loads((LIBRARY / "embedding/bert_mean/tokenizer.json").read_text())["model"]["vocab"]
    tokens = [ids[name] for name in ["[CLS]", "a", "[SEP]"]]
    assert embed(client, [tokens]).data[0].embedding == pytest.approx(unit(MEAN["vectors"][5]), abs=2e-3)


def test_a_long_text_or_the_wrong_model_is_refused(client):
    with pytest.raises(openai.BadRequestError, match="502.*40.*--truncate") as refusal:
        embed(client, TEXTS)
    assert refusal.value.code == "context_length_exceeded"
    with pytest.raises(openai.BadRequestError, match="limit is 2048"):
        embed(client, ["a"] * 2049)
    with pytest.raises(openai.BadRequestError, match="made to generate"):
        client.embeddings.create(model="random", input="a")


def test_documents_are_ranked_as_the_cross_encoder_does(client):
    documents = [{"text": TEXTS[0]}, *TEXTS[1:]]
    body = {"query": EXPECTED["query"], "documents": documents, "truncate": True}
    reply = client.post("/rerank", cast_to=object, body=body | {"top_n": 4, "return_documents": True})
    scores = EXPECTED["bert_rerank"]["scores"]
    best = sorted(range(len(TEXTS)), key=lambda index: -scores[index])[:4]
    found = [(it["index"], it["document"]["text"], it["relevance_score"]) for it in reply["results"]]
    assert found == [(index, TEXTS[index], pytest.approx(scores[index], abs=5e-3)) for index in best]
    assert reply["model"] == "encoders/bert_rerank" and reply["device"]["id"]


@pytest.fixture(scope="module")
def http(address: str) -> Iterator[httpx.Client]:
    with httpx.Client(base_url=address, headers={"Authorization": f"Bearer {KEY}"}, timeout=60) as http:
        yield http


@pytest.fixture(scope="module")
def cutting() -> Iterator[httpx.Client]:
    """A server that truncates, of a cross-encoder and of an embedding model that has prompts."""
    names = [LIBRARY / "embedding" / name for name in ["xlm_prompts", "bert_rerank"]]
    with serve(*names, "--truncate") as (_, address), httpx.Client(base_url=address, timeout=60) as http:
        yield http


def post(http: httpx.Client, route: str, **body: Any) -> Any:
    reply = http.post(route, json=body)
    assert reply.status_code == 200 and "surefoot-ignored" not in reply.headers, reply.text
    return reply.json()


def refused(http: httpx.Client, route: str, **body: Any) -> str:
    """The parameter that is at fault."""
    reply = http.post(route, json=body)
    assert reply.status_code == 400, reply.text
    return reply.json()["error"]["param"]


@pytest.mark.parametrize(
    ("given", "prompt"),
    [
        ({"input_type": "query"}, "query: "),
        ({"input_type": "search_query", "truncate": "END"}, "query: "),
        ({"prompt": "query: ", "input_type": "passage"}, "query: "),
        ({"input_type": "document", "truncation": True, "output_dtype": "float"}, "the passage: "),
        ({"input_type": "search_document"}, "the passage: "),
        ({"input_type": "passage"}, "the passage: "),
    ],
)
def test_a_text_gets_the_prefix_of_its_type(
    cutting: httpx.Client, given: dict[str, Any], prompt: str
) -> None:
    reply = post(cutting, "/v1/embeddings", input=TEXTS, **given)
    expected = EXPECTED["xlm_prompts"]["queries" if prompt == "query: " else "vectors"]
    assert reply["prompt"] == prompt
    for item, vector in zip(reply["data"], expected, strict=True):
        assert item["embedding"] == pytest.approx(unit(vector), abs=2e-3)


def test_an_empty_prompt_does_not_hide_the_authors_own(tmp_path: Path) -> None:
    folder = shutil.copytree(LIBRARY / "embedding/xlm_prompts", tmp_path / "model")
    prompts = {"document": "", "passage": "passage: ", "query": "", "Clustering": "topic: ", "any": "any: "}
    settings = {"prompts": prompts, "default_prompt_name": "any"}
    (folder / "config_sentence_transformers.json").write_text(json.dumps(settings))
    with serve(folder) as (_, address), httpx.Client(base_url=address) as http:
        kinds = ["document", "query", "clustering", "classification"]
        used = [post(http, "/v1/embeddings", input="a", input_type=kind)["prompt"] for kind in kinds]
    assert used == ["passage: ", "", "topic: ", "any: "]


def test_a_model_without_prompts_embeds_every_type_alike(http: httpx.Client) -> None:
    for kind in ["query", "passage", "clustering"]:
        reply = post(http, "/v1/embeddings", input=TEXTS[0], input_type=kind)
        assert reply["data"][0]["embedding"] == pytest.approx(unit(MEAN["vectors"][0]), abs=2e-3)
        assert reply["prompt"] == ""
    for name, value in [("input_type", "image"), ("truncate", "START"), ("prompt", "p" * 9000)]:
        assert refused(http, "/v1/embeddings", input="a", **{name: value}) == name
    assert refused(http, "/v1/embeddings", input="a", prompt="b", prompt_name="query") == "prompt"


def test_the_flag_cuts_texts_unless_a_request_forbids_it(cutting: httpx.Client) -> None:
    ranking = {"query": "a", "documents": TEXTS}
    for route, body, name in [
        ("/v1/embeddings", {"input": TEXTS}, "input"),
        ("/rerank", ranking, "documents"),
    ]:
        assert post(cutting, route, **body)["usage"]["truncated_tokens"] > 400
        for forbids in [False, "NONE"]:
            assert refused(cutting, route, **body, truncate=forbids) == name


def test_each_client_gets_its_own_shape_of_ranking(http: httpx.Client) -> None:
    scores, logits = (EXPECTED["bert_rerank"][name] for name in ["scores", "logits"])
    order = sorted(range(len(TEXTS)), key=lambda index: -scores[index])
    asked = {"query": EXPECTED["query"], "truncate_prompt_tokens": -1}
    for route in ["/rerank", "/v2/rerank"]:
        reply = post(
            http, route, **asked, documents=TEXTS, rank_fields=["text"], return_documents=True, priority=0
        )
        assert [(it["index"], it["document"]["text"]) for it in reply["results"]] == [
            (at, TEXTS[at]) for at in order
        ]
        assert reply["meta"]["tokens"]["input_tokens"] == reply["usage"]["total_tokens"] > 0 and reply["id"]
    for is_raw, values in [(False, scores), (True, logits)]:
        found = post(http, "/rerank", **asked, texts=TEXTS, raw_scores=is_raw, truncation_direction="Right")
        assert found == [{"index": at, "score": pytest.approx(values[at], abs=2e-2)} for at in order]
    for name, value in [("rank_fields", ["title"]), ("instruction", "Be fair."), ("max_chunks_per_doc", 9)]:
        assert refused(http, "/v2/rerank", query="a", documents=["b"], **{name: value}) == name
    later = {"query": "a", "documents": ["b"], "later": 1}
    assert http.post("/rerank", json=later).headers["surefoot-ignored"] == refused(
        http, "/v1/rerank", **later
    )


def test_a_document_is_ranked_by_as_many_tokens_as_are_asked_for(http: httpx.Client) -> None:
    cut = post(http, "/v2/rerank", query="b", documents=["a " * 500], max_tokens_per_doc=3)
    short = post(http, "/v2/rerank", query="b", documents=["a a a"])
    assert cut["results"] == short["results"] and cut["usage"]["truncated_tokens"] == 497
    # To allow a cut after 400 tokens is not to allow one at the model's limit.
    assert (
        refused(http, "/v2/rerank", query="b", documents=["a " * 500], max_tokens_per_doc=400) == "documents"
    )


def vocabulary(folder: Path) -> dict[str, int]:
    return json.loads((folder / "tokenizer.json").read_text())["model"]["vocab"]


def test_each_client_has_its_own_default_for_special_tokens(tmp_path: Path) -> None:
    ids = [vocabulary(LIBRARY)[name] for name in ["<s>", "a", "b"]]
    install_random(tmp_path / "model")
    single = [{"SpecialToken": {"id": "<s>", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}]
    frame = {"type": "TemplateProcessing", "single": single, "pair": single}
    frame["special_tokens"] = {"<s>": {"id": "<s>", "ids": ids[:1], "tokens": ["<s>"]}}
    tokenizer = json.loads((LIBRARY / "tokenizer.json").read_text()) | {"post_processor": frame}
    (tmp_path / "model/tokenizer.json").write_text(json.dumps(tokenizer))
    with serve(tmp_path / "model") as (_, address), httpx.Client(base_url=address) as http:
        reply = post(http, "/tokenize", prompt="ab", return_token_strs=True)
        assert (reply["tokens"], reply["count"], reply["max_model_len"]) == (ids, 3, 256)
        assert reply["token_strs"] == ["<s>", "a", "b"]
        for body in [{"content": "ab"}, {"prompt": "ab", "add_special_tokens": False}]:
            assert post(http, "/tokenize", **body)["tokens"] == ids[1:]
        for body in [{"content": "ab", "add_special": True}, {"prompt": "<s>ab"}]:
            assert post(http, "/tokenize", **body)["tokens"] == ids
        assert [token["id"] for token in post(http, "/tokenize", inputs="ab")[0]] == ids


def test_a_generators_tokens_are_those_that_it_is_given(http: httpx.Client, client: openai.OpenAI) -> None:
    assert post(http, "/tokenize", model="random", content="")["tokens"] == []
    assert post(http, "/tokenize", model="random", prompt="a" * 9999)["count"] == 9999
    pieces = post(http, "/tokenize", model="tagged", content="aé<|end|>", with_pieces=True)["tokens"]
    assert [it["piece"] for it in pieces] == ["a", [0xC3], [0xA9], "<|end|>"]

    chat = {"model": "tagged", "messages": [{"role": "user", "content": "Hello <|end|>"}]}
    chat["tools"] = [{"type": "function", "function": {"name": "clock"}}]
    usage = client.chat.completions.create(**chat, max_tokens=1).usage
    assert post(http, "/tokenize", **chat)["count"] == usage.prompt_tokens
    assert refused(http, "/tokenize", **chat, add_generation_prompt=False) == "add_generation_prompt"
    assert refused(http, "/tokenize", model="tagged", content="a", parse_special=False) == "parse_special"
    assert (
        refused(http, "/tokenize", model="tagged", content="a" * 250_001, with_pieces=True) == "with_pieces"
    )
    assert (refused(http, "/tokenize", content="a"), refused(http, "/tokenize", model="tagged")) == (
        "model",
        "prompt",
    )


def test_an_encoders_tokens_are_those_that_it_counts(http: httpx.Client, cutting: httpx.Client) -> None:
    assert [len(tokens) for tokens in post(http, "/tokenize", inputs=TEXTS)] == MEAN["lengths"]
    ids = vocabulary(LIBRARY / "embedding/bert_mean")
    [[first, _, second, last]] = post(http, "/tokenize", inputs="é A")
    assert first == {"id": ids["[CLS]"], "text": "[CLS]", "special": True, "start": None, "stop": None}
    assert (
        second == {"id": ids["a"], "text": "A", "special": False, "start": 3, "stop": 4} and last["special"]
    )
    assert refused(http, "/tokenize", inputs="a" * 250_001) == "inputs"

    for kind in ["query", "document"]:
        embedded = post(cutting, "/v1/embeddings", input="a cat", input_type=kind)
        counted = post(cutting, "/tokenize", model=embedded["model"], prompt="a cat", input_type=kind)
        assert counted["count"] == embedded["usage"]["prompt_tokens"]


@pytest.mark.parametrize(
    ("route", "body"),
    [
        ("/v1/embeddings", {"input": "a", "input_type": "query", "prompt": "b", "output_dimension": 4}),
        (
            "/v2/rerank",
            {"query": "a", "documents": ["b"], "top_n": 1, "max_tokens_per_doc": 1, "truncate": True},
        ),
        ("/rerank", {"query": "a", "texts": ["b"], "raw_scores": True, "return_text": True}),
        ("/tokenize", {"model": "random", "content": "a", "add_special": True, "with_pieces": True}),
        (
            "/tokenize",
            {"model": "random", "prompt": "a", "add_special_tokens": True, "return_token_strs": True},
        ),
        ("/tokenize", {"model": "random", "messages": [{"role": "user", "content": "a"}], "tools": []}),
        ("/tokenize", {"inputs": ["a"], "add_special_tokens": False, "input_type": "query"}),
    ],
)
def test_a_wrong_type_is_refused_by_name(http: httpx.Client, route: str, body: dict[str, Any]) -> None:
    for name in body:
        assert refused(http, route, **body | {name: [[1.5]]}).startswith(name)
        for odd in [None, True, -7, 1e300, "", "\0é", [], {}]:
            assert http.post(route, json=body | {name: odd}).status_code in (200, 400, 404)
    post(http, route, **body)

"""Embeddings and reranking, against what sentence-transformers gives for two random models."""

import json
import math

import openai
import pytest
from conftest import LIBRARY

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
    with pytest.raises(openai.BadRequestError, match="502.*40") as refusal:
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

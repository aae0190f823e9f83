"""Models, errors as the client sees them, metrics, and the life of the process."""

import json
import shutil
import signal
import socket
import urllib.error
import urllib.request

import openai
import pytest
from conftest import KEY, connect, install_random, serve
from prometheus_client.parser import text_string_to_metric_families

HELLO = [{"role": "user", "content": "Hello"}]


def metrics(address):
    request = urllib.request.Request(f"{address}/metrics", headers={"Authorization": f"Bearer {KEY}"})
    families = text_string_to_metric_families(urllib.request.urlopen(request).read().decode())
    samples = [sample for family in families for sample in family.samples]
    return {
        (sample.name.removeprefix("surefoot_"), *sample.labels.values()): sample.value for sample in samples
    }


def test_the_list_has_what_the_folder_has(client):
    tasks = {model.id: model.task for model in client.models.list()}
    generators = dict.fromkeys(["bare", "random", "tagged"], "generate")
    assert tasks == generators | {"encoders/bert_mean": "embed", "encoders/bert_rerank": "rerank"}
    assert client.models.retrieve("encoders/bert_mean").task == "embed"


def test_the_inventory_has_the_device_that_replies(client, address):
    device = client.completions.create(model="random", prompt="a", max_tokens=1).device["id"]
    inventory = client.get(f"{address}/devices", cast_to=object)
    assert [entry["status"] for entry in inventory["devices"] if device in entry["routes"]] == ["ready"]


def test_refusals_become_the_clients_own_exceptions(client, address):
    with pytest.raises(openai.AuthenticationError):
        connect(address, "sk-wrong").models.list()
    with pytest.raises(openai.NotFoundError, match="'random'"):
        client.chat.completions.create(model="gpt-4o", messages=HELLO)
    with pytest.raises(openai.BadRequestError, match="has 307 tokens, and the context holds 256") as refusal:
        client.chat.completions.create(
            model="random", messages=[{"role": "user", "content": "a" * 300}], stream=True
        )
    assert refusal.value.code == "context_length_exceeded"
    with pytest.raises(openai.BadRequestError) as refusal:
        client.chat.completions.create(model="random", messages=HELLO, web_search_options={})
    assert (refusal.value.param, refusal.value.type) == ("web_search_options", "invalid_request_error")
    with pytest.raises(openai.APIStatusError) as refusal:
        client.completions.create(model="random", prompt="a" * 9_000_000)
    assert refusal.value.status_code == 413


def test_prometheus_reads_the_metrics(client, address):
    before = metrics(address)
    client.completions.create(model="random", prompt="count", max_tokens=7, n=2)
    grown = {name: value - before.get(name, 0) for name, value in metrics(address).items()}
    assert grown["requests_total", "/v1/completions", "200"] == 1
    assert (grown["prompt_tokens_total", "random"], grown["generated_tokens_total", "random"]) == (10, 14)
    assert (
        grown["first_token_seconds_count", "random"]
        == grown["first_token_seconds_bucket", "random", "+Inf"]
        == 2
    )


def test_sigterm_lets_a_stream_finish_and_takes_no_more(tmp_path):
    install_random(tmp_path / "long", context=4096)
    with serve(tmp_path / "long") as (process, address):
        model = str(tmp_path / "long")
        chunks = connect(address).chat.completions.create(
            model=model,
            messages=HELLO,
            max_tokens=4000,
            n=2,
            stream=True,
            stream_options={"include_usage": True},
        )
        next(chunks)
        assert metrics(address)["generated_tokens_total", model] < 8000
        process.send_signal(signal.SIGTERM)
        assert list(chunks)[-1].usage.completion_tokens == 8000
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection(("127.0.0.1", int(address.rsplit(":")[-1])))
        assert process.wait(10) == 0


def test_no_error_has_a_path_of_the_servers(tmp_path):
    folder = tmp_path / "private place"
    folder.mkdir()
    for name in ["base", "miswritten", "damaged", "gone"]:
        install_random(folder / name)
    (folder / "base/tokenizer_config.json").write_text("{}")
    (folder / "miswritten/tokenizer_config.json").write_text('{"chat_template": "{% if %}"}')
    with serve(folder) as (_, address):
        (folder / "damaged/model.safetensors").write_text("damaged")
        shutil.rmtree(folder / "gone")
        for name in ["base", "miswritten", "damaged", "gone"]:
            for route in ["v1/chat/completions", "v1/messages", "api/chat"]:
                body = json.dumps({"model": name, "messages": HELLO, "max_tokens": 1}).encode()
                request = urllib.request.Request(
                    f"{address}/{route}", body, {"Content-Type": "application/json"}
                )
                with pytest.raises(urllib.error.HTTPError) as refusal:
                    urllib.request.urlopen(request)
                told = refusal.value.read().decode()
                assert name in told and "private" not in told and tmp_path.name not in told

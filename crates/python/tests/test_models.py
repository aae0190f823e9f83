import json
import os
import pickle
import signal
import threading
import time

import numpy as np
import pytest
import surefoot
from conftest import ENCODERS, LIBRARY, MODELS, command
from surefoot import Tensor


@pytest.fixture(scope="module")
def model(tiny):
    return surefoot.load(tiny, "cpu")


def test_replies_are_those_of_the_command(model, tiny):
    flags = ["--max-tokens", "30", "--temperature", "0.8", "--top-k", "9", "--seed", "4", "--system", "be"]
    expected = json.loads(command("run", tiny, "hi", "--json", *flags).stdout)
    settings = {"max_tokens": 30, "temperature": 0.8, "top_k": 9, "seed": 4}
    reply = model.generate("hi", system="be", **settings)
    assert (reply.text, reply.tokens, reply.finish_reason) == (expected["text"], expected["tokens"], "length")
    assert reply.device.id == expected["device"]["id"] == "cpu"
    assert [it.text == reply.text for it in model.generate(["no", "hi"], system="be", **settings)] == [
        False,
        True,
    ]
    messages = [{"role": "system", "content": "be"}, {"role": "user", "content": "hi"}]
    assert model.chat(messages, **settings).text == reply.text
    stream = model.stream(messages, **settings)
    pieces = list(stream)
    assert len(pieces) > 9 and "".join(pieces) == stream.result().text == reply.text
    stop = reply.text[10:13]
    assert model.chat(messages, stop=stop, **settings).text == reply.text.partition(stop)[0]
    assert model.generate("hi", raw=True, max_tokens=1).prompt_tokens == model.tokenize("hi")


def test_a_draft_model_changes_no_reply(tiny):
    plain, drafted = (
        surefoot.load(tiny, "cpu", **keywords).generate("hi", max_tokens=30, seed=1)
        for keywords in ({"speculate": "off"}, {"draft": tiny})
    )
    assert (plain.tokens, plain.drafted) == (drafted.tokens, 0) and 0 < drafted.accepted <= drafted.drafted
    with pytest.raises(surefoot.ModelError, match="no prediction head"):
        surefoot.load(tiny, "cpu", speculate="mtp")


def test_forward_gives_the_logits_of_transformers(model):
    tokens = json.loads((MODELS / "tokens.json").read_text())
    expected = np.fromfile(MODELS / "llama_3/logits.f32", "<f4").reshape(1, len(tokens), -1)
    assert np.abs(model.forward([tokens]).numpy() - expected).mean() < 0.02


def test_errors_are_typed_and_say_what_to_do(model, tiny):
    for kind, words, mistake in [
        (surefoot.DeviceError, "cuda:9", lambda: surefoot.load("no/download", "cuda:9")),
        (surefoot.ModelError, "nothing.gguf", lambda: surefoot.load("nothing.gguf", "cpu")),
        (surefoot.UsageError, "max_length", lambda: surefoot.load(tiny, "cpu", max_length=9)),
        (surefoot.UsageError, "top-p", lambda: model.generate("a", top_p=2)),
        (surefoot.UsageError, "max_tokens=-1", lambda: model.generate("a", max_tokens=-1)),
        (surefoot.UsageError, "loaded to generate", lambda: model.embed("a")),
        (surefoot.InputError, "text 1", lambda: model.generate(["a", None])),
        (surefoot.InputError, "message 0", lambda: model.chat([{"content": "a"}])),
        (surefoot.ContextLengthError, "prompt 1", lambda: model.generate(["a", "a" * 40000], max_tokens=1)),
    ]:
        with pytest.raises(kind, match=words) as caught:
            mistake()
        assert caught.value.fix and str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)
    with pytest.raises(TypeError, match="max_new_tokens"):
        model.generate("a", max_new_tokens=3)
    assert command("run", "nothing.gguf", "hi").returncode == 4


def test_an_encoder_refuses_the_keywords_of_a_generator_by_name():
    adapter = LIBRARY / "adapter_forms/bert"
    for keywords in [{"lora": adapter}, {"adapters": [adapter]}, {"cache": 64}, {"context": 8, "batch": 2}]:
        with pytest.raises(surefoot.UsageError, match=f"cannot use {next(iter(keywords))}=.*no effect"):
            surefoot.load(ENCODERS / "bert_mean", "cpu", **keywords)
    assert command("embed", ENCODERS / "bert_mean", "--lora", adapter, "a").returncode == 4


def test_other_threads_run_and_ctrl_c_stops_the_work(model):
    # A shell starts background jobs with the signal ignored, and Python then sets no handler.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Timer(0.3, os.kill, [os.getpid(), signal.SIGINT]).start()
    start = time.monotonic()
    with pytest.raises(KeyboardInterrupt):
        model.generate(["a"] * 200, max_tokens=30000)
    assert time.monotonic() - start < 3
    assert len(model.generate("a", max_tokens=3).tokens) == 3


def test_vectors_and_scores_are_those_of_the_command(caplog):
    texts = ["the cat", "", "a dog " * 400]
    embedder, reranker = (surefoot.load(ENCODERS / name, "cpu") for name in ("bert_mean", "bert_rerank"))
    vectors = embedder.embed(texts)
    expected = json.loads(command("embed", ENCODERS / "bert_mean", "--json", *texts).stdout)["embeddings"]
    assert (
        vectors.dtype == np.float32 and vectors.flags.writeable and "1 of the texts were cut" in caplog.text
    )
    np.testing.assert_allclose(vectors, expected, atol=1e-5)
    np.testing.assert_allclose(embedder.embed(texts[0]), vectors[0], atol=1e-5)
    assert embedder.embed([]).shape == (0, vectors.shape[1])
    with pytest.raises(surefoot.ContextLengthError):
        embedder.embed(texts, truncate=False)
    best = json.loads(command("rerank", ENCODERS / "bert_rerank", "cat", "--json", *texts).stdout)["results"][
        0
    ]
    assert reranker.rerank("cat", texts, top=1) == [
        pytest.approx((best["index"], best["score"], best["logit"]), abs=1e-5)
    ]


def test_a_type_chooses_the_prompt_and_a_document_can_be_cut():
    embedder, reranker = (surefoot.load(ENCODERS / name, "cpu") for name in ("xlm_prompts", "bert_rerank"))
    np.testing.assert_array_equal(
        embedder.embed("a", input_type="query"), embedder.embed("a", prompt="query: ")
    )
    assert reranker.rerank("b", ["a " * 99], max_tokens_per_doc=3) == reranker.rerank("b", ["a a a"])


@pytest.mark.parametrize(("dtype", "tolerance"), [("float16", 2e-2), ("<f4", 1e-5), (">f8", 1e-12)])
def test_tensors_come_from_numpy_and_go_back(dtype, tolerance):
    a = np.random.default_rng(0).standard_normal((2, 9, 5)).astype(dtype)[:, ::2].swapaxes(0, 1)
    x = Tensor.from_numpy(a, "cpu")
    assert (x.shape, x.dtype, x.device.id) == (a.shape, a.dtype.name, "cpu") and (np.asarray(x) == a).all()
    found = ((2 * x - 1) @ x.transpose()).sum(-1).numpy()
    np.testing.assert_allclose(found, ((2 * a - 1) @ a.swapaxes(1, 2)).sum(-1), tolerance, tolerance)
    with pytest.raises(surefoot.ShapeError) as caught:
        x @ x
    assert (caught.value.expected, caught.value.actual) == ("5 rows on the right", "2")
    with pytest.raises(surefoot.DTypeError, match="int64"):
        Tensor.from_numpy([1, 2], "cpu")


def test_memory_is_counted_while_it_is_held():
    usage = surefoot.get_accelerator().get_memory_usage
    Tensor.from_numpy([1.0], "cpu")
    before, _ = usage("cpu")
    tensor = Tensor.from_numpy(np.zeros(1 << 20, np.float32), "cpu")
    assert usage("cpu")[0] == before + (4 << 20)
    del tensor
    assert usage("cpu")[0] == before and usage("cpu")[1] >= before + (4 << 20)


def test_an_adapter_is_trained_stopped_resumed_and_loaded(tiny, tmp_path):
    def stop_at_five(step):
        if step.done == 5:
            raise KeyboardInterrupt

    start, data = LIBRARY / "adapters/llama_3", LIBRARY / "adapters/texts.jsonl"
    settings = dict(lora=start, steps=20, batch=3, learning_rate=0.01, warmup=3, weight_decay=0.1, clip=0.5)
    with pytest.raises(KeyboardInterrupt):
        surefoot.finetune(tiny, data, tmp_path, "cpu", on_step=stop_at_five, **settings)
    steps = []
    done = surefoot.finetune(tiny, data, tmp_path, "cpu", on_step=steps.append, resume=True, **settings)
    assert (steps[0].done, done.device.id, done.rows) == (6, "cpu", 3)
    assert done.losses == pytest.approx(json.loads((start / "losses.json").read_text()), rel=0.01)
    texts = [
        surefoot.load(tiny, "cpu", lora=lora).generate("the", raw=True, max_tokens=9).text
        for lora in (None, tmp_path)
    ]
    assert texts[0] != texts[1]


def test_placement_limits_and_the_cache_format_are_those_of_the_command(tiny, tmp_path):
    flags = ["--context", "4096", "--kv-cache", "q8_0", "--device", "cpu"]
    expected = json.loads(command("fit", tiny, "--json", *flags).stdout)["placement"][0]
    narrow, wide = (
        surefoot.load(tiny, "cpu", context=4096, kv_cache=form, memory_limit={"cpu": limit})
        for form, limit in [("q8_0", "4GB"), ("f16", 4 * 10**9)]
    )
    (share,) = narrow.placement
    assert (share.id, share.weights, share.holds) == ("cpu", expected["weights"], expected["holds"])
    assert share.memory < wide.placement[0].memory and narrow.expert_cache() is None
    for limit, error in [
        ({"cpu": "1MB"}, surefoot.OutOfMemoryError),
        ({"cpu": "12"}, surefoot.UsageError),
        ({"cpu": -1}, surefoot.UsageError),
        ({"tpu:0": "1GB"}, surefoot.UsageError),
        ("cpu=1GB", TypeError),
    ]:
        with pytest.raises(error):
            surefoot.load(tiny, "cpu", memory_limit=limit)
        with pytest.raises(error):
            surefoot.finetune(tiny, LIBRARY / "adapters/texts.jsonl", tmp_path, "cpu", memory_limit=limit)
    with pytest.raises(surefoot.UsageError, match="kv_cache="):
        surefoot.load(ENCODERS / "bert_mean", "cpu", kv_cache="q8_0")

"""Images in all four APIs, sent by each one's own client to a tiny vision model."""

import base64
import shutil

import anthropic
import ollama
import openai
import pytest
from conftest import CRATES, KEY, LIBRARY, connect, install_random, serve

FILES = CRATES / "images/tests/fixtures"
FIRST, SECOND, PHOTO = [(FILES / name).read_bytes() for name in ["rgb.png", "turned_3.png", "rgb.jpg"]]
CUT = PHOTO[:-40]
# More than a page of the cache follows each image.
ASKED = "What is this? " * 12
URL = "https://example.invalid/a.png"
CALL = {"id": "a", "type": "function", "function": {"name": "look", "arguments": "{}"}}


@pytest.fixture(scope="module")
def address(tmp_path_factory):
    folder = tmp_path_factory.mktemp("vision")
    for name in ["seeing", "unloaded"]:
        shutil.copytree(LIBRARY / "vision/smolvlm", folder / name, ignore=shutil.ignore_patterns("gguf"))
    install_random(folder / "blind")
    with serve(folder, "--api-key", KEY) as (_, address):
        yield address


@pytest.fixture
def client(address):
    return connect(address)


@pytest.fixture
def claude(address):
    return anthropic.Anthropic(base_url=address, api_key=KEY, max_retries=0)


@pytest.fixture
def llama(address):
    return ollama.Client(address, headers={"Authorization": f"Bearer {KEY}"})


def encoded(file):
    return base64.b64encode(file).decode()


def url(file):
    return file if isinstance(file, str) else f"data:image/png;base64,{encoded(file)}"


def part(file, **more):
    return {"type": "image_url", "image_url": {"url": url(file), **more}}


def item(file, **more):
    return {"type": "input_image", "image_url": url(file), **more}


def block(file):
    return {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": encoded(file)}}


def text(said=ASKED, kind="text"):
    return {"type": kind, "text": said}


def user(*parts):
    return {"role": "user", "content": list(parts)}


def with_result(*parts):
    called = {"role": "assistant", "tool_calls": [CALL]}
    return [user(text("Go")), called, {"role": "tool", "tool_call_id": "a", "content": list(parts)}]


def items_with_result(*parts):
    called = {"type": "function_call", "call_id": "a", "name": "look", "arguments": "{}"}
    result = {"type": "function_call_output", "call_id": "a", "output": list(parts)}
    return [{"role": "user", "content": "Go"}, called, result]


def blocks_with_result(*parts):
    called = {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "look", "input": {}}]}
    return [
        user(text("Go")),
        called,
        user({"type": "tool_result", "tool_use_id": "a", "content": list(parts)}),
    ]


@pytest.fixture
def chat(client, salt):
    def reply(messages, model="seeing", **parameters):
        parameters = {"max_tokens": 1, "temperature": 0, "extra_body": salt} | parameters
        return client.chat.completions.create(model=model, messages=messages, **parameters)

    return reply


@pytest.fixture
def assert_was_prompt(chat):
    """Checks that the test has had the prompt of this chat computed, with the very same images."""

    def check(tokens, messages):
        usage = chat(messages).usage
        assert usage.prompt_tokens == tokens
        assert usage.prompt_tokens_details.cached_tokens >= (tokens - 1) // 64 * 64 > 64

    return check


def refusal(request):
    with pytest.raises((openai.APIStatusError, anthropic.APIStatusError, ollama.ResponseError)) as caught:
        request()
    assert caught.value.status_code == 400
    return str(caught.value)


def test_a_chats_reply_depends_on_its_image_and_reuses_only_the_same_one(chat):
    first, second, again = [chat([user(part(it), text())], logprobs=True) for it in [FIRST, SECOND, FIRST]]
    scores = [it.choices[0].logprobs.content[0].logprob for it in [first, second, again]]
    assert scores[0] == pytest.approx(scores[2], abs=1e-4) != scores[1]
    cached = [it.usage.prompt_tokens_details.cached_tokens for it in [first, second, again]]
    tokens = first.usage.prompt_tokens
    assert cached[0] == 0 and cached[1] < 64 < (tokens - 1) // 64 * 64 <= cached[2]
    assert tokens == second.usage.prompt_tokens > chat([user(text())]).usage.prompt_tokens


def test_a_mark_that_a_user_types_is_text(chat):
    def tokens(said, *images):
        return chat([user(*images, text(said))]).usage.prompt_tokens

    assert tokens("<image>") > tokens("a") + 1
    assert tokens("<image>", part(FIRST)) - tokens("a", part(FIRST)) == tokens("<image>") - tokens("a")


def test_responses_have_images_in_messages_results_and_stored_turns(client, salt, assert_was_prompt):
    def create(input, **more):
        return client.responses.create(
            model="seeing", input=input, max_output_tokens=1, extra_body=salt, **more
        )

    asked = [user(text("See", "input_text"), item(FIRST, detail="auto"), text(kind="input_text"))]
    first, messages = create(asked), [user(text("See"), part(FIRST), text())]
    assert_was_prompt(first.usage.input_tokens, messages)
    assert (
        client.responses.input_tokens.count(model="seeing", input=asked).input_tokens
        == first.usage.input_tokens
    )

    second = create([user(item(PHOTO), text(kind="input_text"))], previous_response_id=first.id)
    messages += [{"role": "assistant", "content": first.output_text}] * bool(first.output_text)
    assert_was_prompt(second.usage.input_tokens, [*messages, user(part(PHOTO), text())])
    blind = {"model": "blind", "input": "a", "previous_response_id": first.id}
    assert "cannot see images" in refusal(lambda: client.responses.create(**blind))

    result = create(items_with_result(item(SECOND), text(kind="input_text")))
    assert_was_prompt(result.usage.input_tokens, with_result(part(SECOND), text()))


def test_messages_have_images_in_turns_and_results(claude, salt, assert_was_prompt):
    for blocks, parts in [
        ([user(block(FIRST), block(PHOTO), text())], [user(part(FIRST), part(PHOTO), text())]),
        (
            blocks_with_result(text("Seen"), block(SECOND), text()),
            with_result(text("Seen"), part(SECOND), text()),
        ),
    ]:
        usage = claude.messages.create(model="seeing", messages=blocks, max_tokens=1, extra_body=salt).usage
        tokens = claude.messages.count_tokens(model="seeing", messages=blocks).input_tokens
        assert usage.input_tokens + usage.cache_read_input_tokens == tokens
        assert_was_prompt(tokens, parts)


def test_ollama_has_images_in_chats_and_prompts(llama, salt, assert_was_prompt):
    options = {"num_predict": 1} | salt
    reply = llama.chat(
        "seeing", [{"role": "user", "content": ASKED, "images": [FIRST, PHOTO]}], options=options
    )
    assert_was_prompt(reply.prompt_eval_count, [user(part(FIRST), part(PHOTO), text())])
    reply = llama.generate("seeing", ASKED, images=[FILES / "turned_3.png"], options=options)
    assert_was_prompt(reply.prompt_eval_count, [user(part(SECOND), text())])
    assert llama.generate("seeing", images=[FIRST], options=options).done_reason != "load"
    assert "'images'" in refusal(lambda: llama.generate("seeing", "a", images=[FIRST], raw=True))


def test_show_says_which_models_see_without_loading_them(llama):
    assert ["vision" in llama.show(name).capabilities for name in ["unloaded", "blind"]] == [True, False]
    assert "unloaded:latest" not in [it.model for it in llama.ps().models]


def test_a_model_that_cannot_see_says_so(chat, client, claude, llama):
    for request in [
        lambda: chat([user(part(FIRST))], "blind"),
        lambda: client.responses.create(model="blind", input=[user(item(FIRST))]),
        lambda: claude.messages.create(model="blind", messages=[user(block(FIRST))], max_tokens=1),
        lambda: llama.generate("blind", "a", images=[FIRST]),
    ]:
        assert "cannot see images" in refusal(request)


def test_no_url_is_fetched_and_no_path_is_opened(chat, client, claude):
    create = client.responses.create
    for named in [URL, str(FILES / "rgb.png"), (FILES / "rgb.png").as_uri()]:
        assert "no path is opened" in refusal(lambda it=named: chat([user(part(it))]))
        assert "no path is opened" in refusal(lambda it=named: create(model="seeing", input=[user(item(it))]))
    linked = [user({"type": "image", "source": {"type": "url", "url": URL}})]
    assert "fetches no URL" in refusal(
        lambda: claude.messages.create(model="seeing", messages=linked, max_tokens=1)
    )


@pytest.mark.parametrize("stream", [False, True])
def test_a_file_that_cannot_be_read_is_refused_with_the_cause(chat, stream):
    assert "PDF" in refusal(lambda: chat([user(part(b"%PDF-1.7"))], stream=stream))
    assert "damaged or cut short" in refusal(lambda: chat([user(part(CUT))], stream=stream))
    assert "limit is 1000" in refusal(lambda: chat([user(*[part(FIRST)] * 1001)], stream=stream))
    assert "detail" in refusal(lambda: chat([user(part(FIRST, detail="low"))], stream=stream))
    assert chat([user(part(FIRST))]).usage.completion_tokens == 1


def test_what_cannot_be_shown_does_not_end_an_agents_work(client, claude):
    create = claude.messages.with_raw_response.create
    reply = create(model="seeing", messages=blocks_with_result(block(b"BM1234")), max_tokens=1)
    assert reply.headers["surefoot-ignored"] == "messages[].content[].content[].type=image"
    given = items_with_result(item(URL), item(FIRST, detail="low"))
    reply = client.responses.with_raw_response.create(model="seeing", input=given, max_output_tokens=1)
    assert (
        reply.headers["surefoot-ignored"] == "input[].output[].detail=low, input[].output[].type=input_image"
    )


def test_a_body_has_room_for_photos_but_not_for_more_text(chat, claude):
    # A phone's motion photo has its video after the picture.
    photos = [PHOTO + bytes([number]) * 5_000_000 for number in range(3)]
    assert chat([user(*map(part, photos))]).usage.completion_tokens == 1
    assert claude.messages.count_tokens(model="seeing", messages=[user(*map(block, photos))]).input_tokens > 0
    with pytest.raises(anthropic.APIStatusError, match="Beside its images") as caught:
        claude.messages.count_tokens(model="seeing", messages=[user(block(FIRST), text("a" * 8_000_001))])
    assert caught.value.status_code == 413


def test_a_gguf_model_sees_with_the_tower_that_is_named(tmp_path):
    files, asked = (
        LIBRARY / "vision/smolvlm/gguf",
        {"model": "model", "messages": [user(part(FIRST))], "max_tokens": 1},
    )
    alone = shutil.copy(files / "model.gguf", tmp_path)
    with serve(alone) as (_, address):
        assert "--mmproj" in refusal(lambda: connect(address).chat.completions.create(**asked))
    with serve(alone, "--mmproj", files / "mmproj-F16.gguf") as (_, address):
        assert connect(address).chat.completions.create(**asked).usage.prompt_tokens > 64

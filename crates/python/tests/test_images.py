"""Images in each form that a caller may have them."""

import base64
import json
import shutil

import pytest
import surefoot
from conftest import CRATES, LIBRARY
from PIL import Image

FILES = CRATES / "images/tests/fixtures"
FIRST, SECOND = FILES / "rgb.png", FILES / "turned_3.png"
ONE = {"max_tokens": 1, "logprobs": 0, "temperature": 0}


@pytest.fixture(scope="module")
def model():
    return surefoot.load(LIBRARY / "vision/smolvlm", "cpu", threads=1)


def seen(reply):
    return reply.prompt_tokens, pytest.approx(reply.logprobs[0].logprob, abs=1e-5)


def user(*parts):
    return [{"role": "user", "content": list(parts)}]


def test_every_form_of_an_image_gives_the_same_reply(model):
    data, question = FIRST.read_bytes(), {"type": "text", "text": "Why?"}
    url = f"data:image/png;base64,{base64.b64encode(data).decode()}"
    expected = seen(model.generate("Why?", images=[FIRST], **ONE))
    assert model.sees_images and seen(model.generate("Why?", images=[SECOND], **ONE)) != expected
    for image in [FIRST, str(FIRST), data, bytearray(data), url, Image.open(FIRST)]:
        assert seen(model.generate("Why?", images=image, **ONE)) == expected
        assert seen(model.chat(user({"type": "image", "image": image}, question), **ONE)) == expected
    for image in [url, {"url": url}, {"url": FIRST}]:
        assert seen(model.chat(user({"type": "image_url", "image_url": image}, question), **ONE)) == expected
    assert seen(model.chat(user(question), images=iter([FIRST]), **ONE)) == expected
    assert [seen(it) for it in model.generate(["Why?"] * 2, images=iter([FIRST]), **ONE)] == [expected] * 2


def test_images_keep_their_order(model):
    def reply(*files):
        return seen(model.stream("Why?", images=files, **ONE).result())

    parts = user({"type": "image", "path": SECOND}, {"type": "text", "text": "Why?"})
    assert seen(model.chat(parts, images=[FIRST], **ONE)) == reply(FIRST, SECOND) != reply(SECOND, FIRST)


def test_an_image_of_pillows_is_seen_as_its_file_is(model):
    for line in (FILES / "decoded.jsonl").read_text().splitlines():
        file = FILES / json.loads(line)["file"]
        from_pillow, from_file = [model.generate("a", images=it, **ONE) for it in [Image.open(file), file]]
        assert seen(from_pillow) == seen(from_file), file.name


def test_what_is_no_image_is_refused_with_the_cause(model, tiny):
    for image, words in [
        (FILES / "absent.png", "absent.png"),
        ("https://example.invalid/a.png", "no other URL is fetched"),
        (b"%PDF", "PDF"),
        ((FILES / "rgb.jpg").read_bytes()[:-40], "damaged"),
        (Image.new("F", (2, 2)), "mode is F"),
        (7, "it is int"),
    ]:
        with pytest.raises(surefoot.InputError, match=words):
            model.generate("a", images=[image])
    with pytest.raises(surefoot.InputError, match="no path is opened"):
        model.chat(user({"type": "image_url", "image_url": {"url": str(FIRST)}}))
    with pytest.raises(surefoot.UsageError, match="images need the chat template"):
        model.generate("a", images=[FIRST], raw=True)
    blind = surefoot.load(tiny, "cpu")
    with pytest.raises(surefoot.SurefootError, match="cannot see images"):
        blind.generate("a", images=[FIRST])
    assert not blind.sees_images


def test_the_tower_may_be_named_limited_or_left_out(model, tmp_path):
    def tokens(it):
        return len(it.generate("a", images=FIRST, **ONE).prompt_tokens)

    files = LIBRARY / "vision/smolvlm/gguf"
    alone, tower = shutil.copy(files / "model.gguf", tmp_path), files / "mmproj-F16.gguf"
    assert not surefoot.load(alone, "cpu").sees_images
    assert tokens(surefoot.load(alone, "cpu", mmproj=tower)) == tokens(model)
    assert tokens(surefoot.load(alone, "cpu", mmproj=tower, image_tokens=9)) < tokens(model)
    assert not surefoot.load(files / "model.gguf", "cpu", images=False).sees_images
    with pytest.raises(surefoot.UsageError, match="images=False and mmproj"):
        surefoot.load(alone, "cpu", images=False, mmproj=tower)

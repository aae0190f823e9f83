"""Chromium, and a server with the models that the chat page is tried on."""

import shutil

import pytest
import scripted
from conftest import LIBRARY, install_random, serve
from playwright.sync_api import expect, sync_playwright

MARKUP = '<img src=x onerror="document.title=1"><b>bold</b> &amp; señor 🦀'
CODE = 'def f(x):\n\treturn "<a>"  # why'
ANSWER = f"1. **One**\n2. Two\n\n| a | b |\n|---|--:|\n| 1 | 2 |\n\n```python\n{CODE}\n```\n![pic](/leak.png)"
ODD_NAME = "<i>scripted"
FLAGS = ["--disable-quic", "--disable-background-networking", "--disable-component-update"]

expect.set_options(timeout=20_000)


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("private folder")
    install_random(folder / "endless", context=32768)
    install_random(folder / "short", context=64)
    install_random(folder / "base")
    (folder / "base/tokenizer_config.json").write_text("{}")
    shutil.copytree(LIBRARY / "vision/smolvlm", folder / "seeing", ignore=shutil.ignore_patterns("gguf"))
    for name, words in [(ODD_NAME, ["<think>", "<u>Hm</u>", "</think>", MARKUP]), ("writer", [ANSWER])]:
        scripted.write(folder / name, scripted.TAGGED_TEMPLATE, [["<|answer|>", *words, scripted.END]])
    scripted.write(folder / "brief", scripted.TAGGED_TEMPLATE, [["<|answer|>", "Yes.", scripted.END]], 200)
    return folder


@pytest.fixture(scope="session")
def site(folder):
    with serve(folder) as (_, address):
        yield address


@pytest.fixture(scope="session")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=FLAGS)


@pytest.fixture
def page(browser):
    """A tab in a new profile. The test fails if it throws, or breaks its policy."""
    profile, faults = browser.new_context(viewport={"width": 1100, "height": 680}), []
    profile.set_default_timeout(20_000)
    profile.on("weberror", lambda it: faults.append(it.error))
    profile.on("console", lambda line: "Content Security Policy" in line.text and faults.append(line.text))
    yield profile.new_page()
    profile.close()
    assert not faults


def box(page):
    return page.get_by_label("Message", exact=True)


def models(page):
    return page.get_by_label("Model", exact=True)


def press(page, name, **options):
    page.get_by_role("button", name=name, exact=True).last.click(**options)


def start(page, address, model):
    page.goto(address)
    page.wait_for_url("**/#*")
    models(page).select_option(model)


def sent(page, action):
    """The body of the request that `action` leads to."""
    with page.expect_request("**/chat/completions") as request:
        action()
    return request.value.post_data_json


def ask(page, text):
    """Sends a message, and gives the body of its request."""
    box(page).fill(text)
    return sent(page, lambda: box(page).press("Enter"))


def settled(page):
    expect(page.get_by_role("button", name="Stop")).to_be_hidden()


def say(page, text):
    """The same, once the reply has ended."""
    body = ask(page, text)
    settled(page)
    return body


def contents(body):
    return [message["content"] for message in body["messages"]]


def reload(page):
    """Waits for what is being saved, as nobody reloads within milliseconds of typing."""
    page.wait_for_timeout(300)
    page.reload()


def hold(page):
    """Keeps requests for replies waiting. Gives the list that they join."""
    held = []
    page.route("**/chat/completions", lambda route: held.append(route))
    return held

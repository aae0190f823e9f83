"""The chat page, in Chromium, against `surefoot serve`."""

import re
import shutil

import pytest
import scripted
from conftest import install_random, serve
from playwright.sync_api import expect, sync_playwright

MARKUP = '<img src=x onerror="document.title=1"><b>bold</b> &amp; señor 🦀'
ODD_NAME = "<i>scripted"
FLAGS = ["--disable-quic", "--disable-background-networking", "--disable-component-update"]

expect.set_options(timeout=30_000)


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    install_random(folder / "short", context=64)
    install_random(folder / "endless", context=32768)
    scripts = [["<|answer|>", "<think>", "<u>Hm</u>", "</think>", MARKUP, scripted.END]]
    scripted.write(folder / ODD_NAME, scripted.TAGGED_TEMPLATE, scripts)
    return folder


@pytest.fixture(scope="session")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=FLAGS)


@pytest.fixture
def page(browser):
    page, faults = browser.new_page(), []
    page.on("pageerror", lambda error: faults.append(error))
    page.on("console", lambda line: "Content Security Policy" in line.text and faults.append(line.text))
    yield page
    page.close()
    assert not faults


def say(page, text):
    """Sends a message, and gives the body of its request."""
    page.get_by_label("Message", exact=True).fill(text)
    with page.expect_request("**/chat/completions") as request:
        page.keyboard.press("Enter")
    return request.value.post_data_json


def test_a_conversation_is_shown_as_text_with_its_device_and_speed(page, folder):
    with serve(folder) as (_, address):
        page.goto(address)
        page.get_by_label("Model").select_option(ODD_NAME)
        expect(page.locator("#device")).to_contain_text("loads with the first message")
        say(page, "<script>one</script>")
        expect(page.locator("#device")).to_have_text(re.compile(r"\(.+\) · weights \d+ kB · .* of .* free"))
        expect(page.locator(".speed")).to_have_text(re.compile(r"^5 tokens · [\d.]+ tokens a second · \w+"))
        expect(page.locator(".text")).to_have_text(MARKUP)
        expect(page.locator(".thinking p")).to_have_text("<u>Hm</u>")
        assert page.locator("body :is(img, b, i, u, script)").count() == 0

        page.get_by_text("Settings").click()
        page.get_by_label("System message").fill("Be kind.")
        page.get_by_label("Temperature").fill("0")
        sent = say(page, "two")
        assert [turn["content"] for turn in sent["messages"]] == [
            "Be kind.",
            "<script>one</script>",
            MARKUP,
            "two",
        ]
        assert (sent["model"], sent["temperature"]) == (ODD_NAME, 0)
        expect(page.get_by_role("button", name="Send")).to_be_visible()
        page.get_by_role("button", name="New chat").click()
        assert len(say(page, "three")["messages"]) == 2
        expect(page.locator("article")).to_have_count(2)


def test_a_key_is_asked_for(page, folder):
    with serve(folder / ODD_NAME, "--api-key", "right") as (_, address):
        page.goto(address)
        for key, problem in [("wrong", "needs its API key"), ("right", "does not accept")]:
            expect(page.get_by_role("alert")).to_contain_text(problem)
            page.get_by_label("API key").fill(key)
            page.keyboard.press("Enter")
        say(page, "Hello")
        expect(page.locator(".text")).to_have_text(MARKUP)


def test_a_refused_message_is_given_back(page, folder):
    with serve(folder / "short") as (process, address):
        page.goto(address)
        message = page.get_by_label("Message", exact=True)
        say(page, "a" * 100)
        expect(page.get_by_role("alert")).to_contain_text("64")
        expect(message).to_have_value("a" * 100)
        expect(page.locator("article")).to_have_count(0)
        say(page, "Hello")
        expect(page.locator(".speed")).to_contain_text("cut short")
        process.kill()
        process.wait()
        say(page, "Still there?")
        expect(page.get_by_role("alert")).to_contain_text("cannot be reached")
        expect(message).to_have_value("Still there?")


def test_a_reply_can_be_stopped_and_a_lost_one_says_so(page, folder):
    with serve(folder / "endless") as (process, address):
        page.goto(address)
        say(page, "Hello")
        expect(page.locator(".text")).not_to_be_empty()
        page.get_by_role("button", name="Stop").click()
        expect(page.locator(".speed")).to_have_text("stopped")
        page.get_by_role("button", name="New chat").click()
        say(page, "Hello")
        expect(page.locator(".text")).not_to_be_empty()
        process.kill()
        expect(page.get_by_role("alert")).to_contain_text("connection was lost")

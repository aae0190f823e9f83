"""Asking and being answered, in Chromium."""

import re

import pytest
from conftest import LIBRARY, serve
from playwright.sync_api import expect
from rig import (
    ANSWER,
    CODE,
    MARKUP,
    ODD_NAME,
    ask,
    box,
    contents,
    hold,
    models,
    press,
    reload,
    say,
    sent,
    settled,
    start,
)


def test_a_reply_is_text_with_its_thinking_model_placement_and_speed(page, site):
    start(page, site, ODD_NAME)
    say(page, "<script>one</script>")
    expect(page.locator("#status")).to_have_text(re.compile(r"\(.+\) · .* · weights \d+ kB · .* of .* free"))
    facts = rf"^{ODD_NAME} · \w+(:\d)? \(.+\) · 5 tokens · [\d.]+ tokens a second$"
    expect(page.locator(".facts")).to_have_text(re.compile(facts))
    expect(page.locator("#context")).to_have_text(re.compile(r"^\d\d of 2,048$"))
    expect(page.locator(".text")).to_have_text(MARKUP)
    expect(page.locator(".thinking p")).to_be_hidden()
    page.locator("summary").click()
    expect(page.get_by_text("<u>Hm</u>")).to_be_visible()
    assert page.locator("body :is(img, b, i, u, script)").count() == 0


def test_markdown_is_drawn_and_copied_and_fetches_nothing(page, site):
    requests = []
    page.on("request", lambda request: requests.append(request.url))
    page.context.grant_permissions(["clipboard-read"])
    start(page, site, "writer")
    say(page, "Go")
    expect(page.locator(".text ol li strong")).to_have_text("One")
    expect(page.locator(".text td.right")).to_have_text("2")
    expect(page.locator("pre .keyword")).to_have_text(["def", "return"])
    expect(page.locator("pre :is(.string, .comment)")).to_have_text(['"<a>"', "# why"])
    for name, text in [("Copy code", CODE), ("Copy", ANSWER)]:
        press(page, name)
        assert page.evaluate("navigator.clipboard.readText()") == text
    assert all(url.startswith(site) and "leak" not in url for url in requests)


def test_settings_reach_the_server_and_a_wrong_one_is_not_dropped(page, site):
    start(page, site, ODD_NAME)
    press(page, "Settings")
    page.get_by_label("System message").fill("Be kind.")
    page.get_by_label("Thinking", exact=False).select_option("none")
    numbers = {"max_tokens": 9, "top_k": 3, "top_p": 0.5, "min_p": 0.1, "repeat_penalty": 1.1, "seed": 7}
    numbers |= {"presence_penalty": -1, "frequency_penalty": 1, "temperature": 3}
    for name, value in numbers.items():
        page.locator(f"[name={name}]").fill(str(value))
    press(page, "Done")
    expect(page.get_by_label("Temperature")).to_be_focused()
    page.get_by_label("Temperature").fill("0")
    page.keyboard.press("Escape")
    body = say(page, "one")
    assert body.items() >= (numbers | {"temperature": 0, "reasoning_effort": "none"}).items()
    expect(page.locator(".facts")).to_contain_text("tokens")
    press(page, "New chat")
    assert contents(say(page, "two")) == ["Be kind.", "two"]


def test_editing_and_regenerating_keep_every_version_and_the_draft(page, site):
    start(page, site, "brief")
    for text in ["one", "two"]:
        say(page, text)
    box(page).fill("a draft")
    page.get_by_role("button", name="Edit").first.click()
    expect(box(page)).to_have_value("one")
    assert contents(say(page, "uno")) == ["uno"]
    expect(box(page)).to_have_value("a draft")
    assert contents(sent(page, lambda: press(page, "Regenerate"))) == ["uno"]
    settled(page)
    reload(page)
    expect(page.locator("#rounds")).to_contain_text("3 of 3")
    page.get_by_label("Earlier version").dblclick()
    expect(page.locator(".question > p")).to_have_text(["one", "two"])
    assert contents(say(page, "three")) == ["one", "Yes.", "two", "Yes.", "three"]


def test_files_are_attached_kept_and_refused_by_name(page, site):
    picture = (LIBRARY / "vision/wide.png").read_bytes()
    files = {"a.png": picture, "b.txt": "é ```\r\n".encode("utf-16"), "c.txt": b"caf\xe9", "d.txt": b"gone"}
    kind = {"png": "image/png", "txt": "text/plain"}
    start(page, site, "brief")
    given = [{"name": name, "mimeType": kind[name[2:]], "buffer": data} for name, data in files.items()]
    page.locator("#attachments").set_input_files(given)
    expect(page.locator("#problem")).to_contain_text("c.txt is not attached: it is not text in UTF-8")
    press(page, "Remove d.txt")
    reload(page)
    expect(page.locator("#attached li")).to_have_count(2)
    models(page).select_option("brief")
    [[image, text]] = contents(say(page, "Look"))
    assert image["image_url"]["url"].startswith("data:image/png;base64,iVBOR")
    assert text["text"] == "b.txt:\n````\né ```\n````\n\nLook"
    expect(page.locator(".reply .warning")).to_contain_text("brief cannot see images")

    models(page).select_option("seeing")
    press(page, "Regenerate")
    expect(page.locator(".facts")).to_contain_text(re.compile("seeing .* tokens"))
    assert page.locator(".question img").evaluate("it => it.naturalWidth") > 0


def test_a_model_with_no_template_is_explained_without_a_path_or_a_flag(page, site):
    start(page, site, "base")
    with page.expect_response("**/chat/completions") as response:
        say(page, "Hello")
    assert "private" not in response.value.text() and "--raw" not in response.value.text()
    expect(page.locator(".reply .warning")).to_have_text(
        re.compile(r"^base cannot chat.*Choose another[^-/]*$")
    )


def test_a_full_context_is_mended_by_dropping_the_oldest_turns(page, site):
    start(page, site, "brief")
    for letter, length in zip("abcd", [30, 30, 30, 150], strict=True):
        say(page, letter * length)
    expect(page.locator(".reply .warning").last).to_have_text("The context of 200 tokens is full.")
    press(page, "Drop the oldest turns and answer again")
    expect(page.locator(".text")).to_have_text(["Yes."] * 4)
    expect(page.locator("section.dropped")).to_have_count(3)
    settled(page)
    assert contents(say(page, "e")) == ["d" * 150, "Yes.", "e"]

    press(page, "New chat")
    say(page, "f" * 300)
    expect(page.locator(".reply .warning")).to_contain_text("Edit the message")
    assert contents(say(page, "g")) == ["g"]
    expect(page.locator(".reply .warning").first).to_contain_text("does not see this turn")
    press(page, "New chat")
    models(page).select_option("short")
    say(page, "h")
    expect(page.locator(".reply .warning")).to_contain_text("The reply is cut short")


@pytest.mark.parametrize("pause", [0, 700])
def test_a_second_click_on_send_stops_nothing(page, site, pause):
    start(page, site, "brief")
    held, spot = hold(page), page.locator("#send").bounding_box()
    box(page).fill("Hello")
    page.mouse.click(spot["x"] + 5, spot["y"] + 5)
    page.wait_for_timeout(pause)
    page.mouse.click(spot["x"] + 5, spot["y"] + 5, click_count=1 if pause else 2)
    page.wait_for_timeout(200)
    [route] = held
    route.continue_()
    expect(page.locator(".text")).to_have_text("Yes.")


def test_a_stop_before_the_first_token_loses_no_text(page, site):
    start(page, site, "brief")
    hold(page)
    ask(page, "The question")
    box(page).fill("The next")
    box(page).press("Escape")
    expect(page.locator(".facts")).to_have_text("brief · stopped")
    expect(page.locator(".question > p")).to_have_text("The question")
    expect(box(page)).to_have_value("The next")


def test_the_key_is_asked_for_and_the_focus_stays_where_it_is(page, folder):
    with serve(folder / "brief", "--api-key", "right") as (_, address):
        page.goto(address)
        key = page.get_by_label("API key")
        for typed, problem in [("wrong", "needs its API key"), ("right", "does not accept")]:
            expect(page.locator("#warnings")).to_contain_text(problem)
            expect(key).to_be_focused()
            key.fill(typed)
            key.press("Enter")
        expect(box(page)).to_be_focused()
        held = hold(page)
        ask(page, "Hello")
        page.route("**/v1/models", lambda route: route.fulfill(status=401))
        expect(key).to_be_visible()
        expect(box(page)).to_be_focused()
        key.fill("new")
        held[0].continue_()
        settled(page)
        page.keyboard.type(" key")
        expect(key).to_have_value("new key")
        expect(box(page)).to_have_value("")


def test_the_view_follows_a_reply_until_the_reader_scrolls_up(page, site):
    start(page, site, "endless")
    ask(page, "A line\n" * 60)
    end = page.locator(".facts")
    expect(page.locator(".text")).not_to_be_empty()
    expect(end).to_be_in_viewport(ratio=1)
    # Both are far more than a line at a time.
    box(page).fill("A line\n" * 8)
    page.locator("#rounds").evaluate("it => it.style.paddingTop = '900px'")
    expect(end).to_be_in_viewport(ratio=1)
    page.mouse.move(600, 300)
    page.mouse.wheel(0, -200)
    expect(page.locator("#to-end")).to_be_visible()
    page.wait_for_timeout(300)
    expect(end).not_to_be_in_viewport()
    press(page, "Go to the end")
    expect(end).to_be_in_viewport(ratio=1)
    press(page, "Stop")
    expect(page.locator(".facts")).to_have_text(re.compile(r"^endless · \w+.* · stopped$"))


def test_a_server_that_goes_is_told_of(page, folder):
    with serve(folder / "endless") as (process, address):
        start(page, address, str(folder / "endless"))
        ask(page, "Hello")
        expect(page.locator(".text")).not_to_be_empty()
        process.kill()
        expect(page.locator(".reply .warning")).to_contain_text("connection was lost")
        say(page, "Still there?")
        expect(page.locator(".reply .warning").last).to_contain_text("cannot be reached")
        expect(page.locator(".question > p").last).to_have_text("Still there?")


def test_the_list_follows_the_server_and_no_model_takes_anothers_place(page, folder):
    with serve(folder) as (_, address):
        start(page, address, "brief")
    with serve(folder / "writer", "--port", address.rsplit(":")[-1]):
        expected = ["brief (not on this server)", str(folder / "writer")]
        expect(models(page).locator("option")).to_have_text(expected)
        say(page, "Hello")
        expect(page.locator(".reply .warning")).to_contain_text("no longer has brief")

"""The conversations that a browser keeps, and the page on a phone, in the dark and by keyboard."""

import json
import re

from playwright.sync_api import expect
from rig import ANSWER, ask, box, contents, hold, models, press, reload, say, settled, start

TITLES = "#conversations a"

# As version 1 of the format has it. Every later page must open this.
FIRST_FORMAT = {
    "id": "old",
    "revision": 3,
    "name": "Named",
    "updated": 1_700_000_000_000,
    "settings": {"system": "Be kind.", "temperature": "0"},
    "draft": {"text": "A draft", "attachments": [{"name": "a.txt", "text": "A file"}]},
    "rounds": [
        {
            "parent": -1,
            "dropped": 0,
            "question": {"text": "Why?", "attachments": []},
            "reply": {"text": "Because.", "thinking": "Hm.", "end": "stop", "model": "brief"},
        }
    ],
    "last": 0,
}
STORE = """([version, conversation]) => new Promise((resolve) => {
  const opening = indexedDB.open("surefoot-chat", version);
  const table = () => opening.result.createObjectStore("conversations", { keyPath: "id" });
  opening.onupgradeneeded = () => table().put(conversation);
  opening.onsuccess = () => resolve(opening.result.close());
})"""


def test_a_reload_keeps_the_turns_the_draft_and_a_reply_that_was_under_way(page, site):
    start(page, site, "brief")
    say(page, "one")
    models(page).select_option("endless")
    ask(page, "two")
    expect(page.locator(".text").last).not_to_be_empty()
    box(page).fill("three")
    page.on("dialog", lambda dialog: dialog.accept())
    reload(page)
    expect(page.locator(".question > p")).to_have_text(["one", "two"])
    expect(page.locator(".text").last).not_to_be_empty()
    expect(page.locator(".facts").last).to_have_text("endless · not finished")
    expect(box(page)).to_have_value("three")
    expect(models(page)).to_have_value("endless")


def test_the_first_format_opens_and_a_later_one_is_left_alone(page, site):
    page.goto(f"{site}/health")
    page.evaluate(STORE, [1, FIRST_FORMAT])
    page.goto(f"{site}/#old")
    expect(page.locator(TITLES)).to_have_text("Named")
    assert contents(say(page, "More")) == ["Be kind.", "Why?", "Because.", "a.txt:\n```\nA file\n```\n\nMore"]

    page.goto(f"{site}/health")
    page.evaluate("new Promise((resolve) => indexedDB.deleteDatabase('surefoot-chat').onsuccess = resolve)")
    page.evaluate(STORE, [2, FIRST_FORMAT])
    start(page, site, "brief")
    say(page, "Hello")
    expect(page.locator("#unsaved")).to_contain_text(re.compile("not being saved.*A later Surefoot"))


def test_a_new_chat_leaves_the_old_one_in_the_list_with_its_reply(page, site):
    start(page, site, "brief")
    held = hold(page)
    ask(page, "First")
    box(page).fill("Unsent")
    press(page, "New chat")
    expect(page.locator("section")).to_have_count(0)
    held[0].continue_()
    page.go_back()
    expect(page.locator(".text")).to_have_text("Yes.")
    expect(box(page)).to_have_value("Unsent")


def test_conversations_are_renamed_exported_deleted_and_brought_back(page, site):
    start(page, site, "writer")
    for text in ["First", "Second", "Third"]:
        press(page, "New chat")
        say(page, text)
    press(page, "Rename or export First")
    page.keyboard.type("<b>../Old</b>")
    files = {}
    for kind in ["JSON", "Markdown"]:
        with page.expect_download() as download:
            press(page, f"Export as {kind}")
        files[download.value.suggested_filename] = download.value.path().read_text()
    assert contents(json.loads(files["b Old b.json"])) == ["First", ANSWER]
    assert files["b Old b.md"].endswith(f"## You\n\nFirst\n\n## writer\n\n{ANSWER}\n")
    press(page, "Done")

    press(page, "Delete Third", click_count=2)
    expect(page.locator("section")).to_have_count(0)
    press(page, "Delete Second")
    press(page, "Undo")
    expect(page.locator(".question > p")).to_have_text("Second")
    reload(page)
    expect(page.locator(TITLES)).to_have_text(["Second", "<b>../Old</b>"])


def test_two_tabs_lose_nothing_of_each_other(page, site):
    start(page, site, "brief")
    say(page, "one")
    other = page.context.new_page()
    other.goto(page.url)
    say(other, "two")
    expect(page.locator(".question > p")).to_have_text(["one", "two"])

    held = hold(page)
    ask(page, "three")
    expect(other.locator("section")).to_have_count(3)
    say(other, "four")
    held[0].continue_()
    for tab in [page, other]:
        expect(tab.locator(TITLES)).to_have_count(2)
    expect(page.locator(".text")).to_have_text(["Yes."] * 3)
    expect(other.locator(".question > p")).to_have_text(["one", "two", "three", "four"])


def test_a_phone_shows_all_of_it_in_light_and_dark(page, site):
    page.set_viewport_size({"width": 390, "height": 700})
    start(page, site, "writer")
    say(page, "w" * 300)
    outside = (
        "[...document.querySelectorAll('main *')].filter((it) => it.getBoundingClientRect().right > 390)"
    )
    assert page.evaluate(f"{outside}.length") == 0
    expect(page.locator("#send")).to_be_in_viewport(ratio=1)
    expect(page.locator(TITLES)).to_be_hidden()
    press(page, "Chats")
    page.locator(TITLES).click()
    expect(page.locator(TITLES)).to_be_hidden()

    body, (light, dark) = page.locator("body"), ["rgb(253, 253, 251)", "rgb(23, 25, 27)"]
    expect(body).to_have_css("background-color", light)
    page.emulate_media(color_scheme="dark")
    expect(body).to_have_css("background-color", dark)
    press(page, "Chats")
    page.get_by_label("Theme").select_option("light")
    reload(page)
    expect(body).to_have_css("background-color", light)


def test_the_keyboard_alone_reaches_everything(page, site):
    def reach(name):
        for _ in range(40):
            page.keyboard.press("Shift+Tab")
            if page.evaluate("(it => it.ariaLabel ?? it.textContent)(document.activeElement)") == name:
                return page.keyboard.press("Enter")
        raise AssertionError(f"{name} cannot be reached")

    start(page, site, "brief")
    page.reload()
    expect(box(page)).to_be_focused()
    for keys in ["a", "Shift+Enter", "b", "Enter"]:
        page.keyboard.press(keys)
    expect(page.locator(".text")).to_have_text("Yes.")
    settled(page)
    reach("Regenerate")
    expect(page.locator("#rounds")).to_contain_text("2 of 2")
    settled(page)
    for name in ["Earlier version", "Edit", "Cancel", "Settings", "Done", "Delete a b", "Undo", "New chat"]:
        reach(name)
    expect(page.locator(TITLES)).to_have_text("a b")
    expect(box(page)).to_be_focused()

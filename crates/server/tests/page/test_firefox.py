"""The basic run in Firefox, whose usual build Playwright cannot drive."""

import shutil

from selenium import webdriver
from selenium.webdriver.common.keys import Keys
from selenium.webdriver.support.ui import Select, WebDriverWait


def test_it_chats_draws_copies_and_keeps(site):
    options = webdriver.FirefoxOptions()
    options.binary_location = shutil.which("firefox-esr")
    options.add_argument("--headless")
    with webdriver.Firefox(options, webdriver.FirefoxService(shutil.which("geckodriver"))) as firefox:

        def find(selector):
            return firefox.find_element("css selector", selector)

        def expect(selector, *texts):
            read = "return [...document.querySelectorAll(arguments[0])].map((it) => it.textContent)"
            WebDriverWait(firefox, 20).until(lambda _: firefox.execute_script(read, selector) == list(texts))

        firefox.get(site)
        WebDriverWait(firefox, 20).until(lambda _: "#" in firefox.current_url)
        Select(find("#choice select")).select_by_value("writer")
        find("#message").send_keys("Go", Keys.ENTER)
        expect(".reply:not([aria-busy]) pre .keyword", "def", "return")
        find("figure button").click()
        expect("figure button", "Copied")
        find("#message").send_keys(Keys.CONTROL, "v")
        expect("#problem, #unsaved", "", "")
        assert find("#message").get_property("value").startswith("def f(x):")

        firefox.execute_async_script("setTimeout(arguments[0], 300)")
        firefox.refresh()
        expect(".text td", "1", "2")
        expect("#conversations a", "Go")
        assert "tokens a second" in find(".facts").text and find("#message").get_property("value").startswith(
            "def"
        )

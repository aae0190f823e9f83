"""The page's reader of Markdown, against markdown-it and on random text."""

import random
import re
from html.parser import HTMLParser

import pytest
from markdown_it import MarkdownIt

SAMPLES = [
    "# Title #\nText\n## *Two*\n\nThree\n---\n\n***\n####### no\n#no",
    "*a* **b** ***c*** _d_ __e__ ~~f~~ *a **b** c* **a *b*** 2 * 3 * 4 snake_case_name ~5 to ~6 **open",
    "**Note:** this, *(that)* and **`code`**. un*frigging*believable *a**b**c*",
    "`a * b` `` a ` b `` \\*not\\* \\\\ C:\\dir `<b>` <b>x</b> `open",
    '[a *b*](https://a.test/x_(y) "t") <https://b.test> [x][y] [[1]](http://c.test)',
    "- a\n- b\n  - c\n\n    d\n  - e\n- f\nlazy\n\nafter",
    "3. a\n4. b\n\n   ```sh\n   ls\n\n     -l\n   ```\n5. c\n\n- d",
    "Steps:\n1. a\n   - b\n   - c\n2. d\n\nIn\n1984. it was",
    "> a\n> > b\n>\n> - c\n> - d\n\n> e\nlazy\n\nout",
    "````md\n```\nin\n```\n````\n~~~\n\ttab\n~~~\n```js\nopen",
    "    code\n\n      more\n\ntext\n    not code",
    "Text\n| a | `b\\|c` |\n|:-:|--:|\n| *1* | |\n\na | b\n--|--\n1 | 2\n# end",
    "a | b\nno table\n\n-\n- b\n* * *\n+ c",
]
DRAW = """async (texts) => {
  const { markdown } = await import("./markdown.js");
  return texts.map((text) => {
    const [root, start] = [document.createElement("div"), performance.now()];
    for (const node of markdown(text)) root.append(node);
    return [root.innerHTML, performance.now() - start];
  });
}"""
TAGS = "p h1 h2 h3 h4 h5 h6 hr blockquote ul ol li table thead tbody tr th td em strong del a code pre"
WRAPPERS = ["div", "figure", "figcaption", "span", "button"]


class Outline(HTMLParser):
    """Tags, links and words, without what only dresses them. The page has paragraphs in every list."""

    def __init__(self, html):
        super().__init__()
        self.found, self.open = [], []
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.note(tag, dict(attributes))
        self.open += [tag] * (tag != "hr")

    def handle_endtag(self, tag):
        if tag != "hr":
            self.open.pop()
            self.note(tag, {})

    def note(self, tag, attributes):
        tag = {"s": "del"}.get(tag, tag)
        assert tag in TAGS.split() + WRAPPERS and not any(name.startswith("on") for name in attributes)
        assert re.match("(?i)https?://|mailto:", attributes.get("href", "mailto:"))
        if tag not in WRAPPERS and (tag, *self.open[-1:]) != ("p", "li"):
            aligned = attributes.get("style", attributes.get("class", "")).split(":")[-1]
            start = attributes.get("start", "1") if tag == "ol" else ""
            self.found.append(f"<{tag} {attributes.get('href', '')}{start}{aligned * (tag in ['th', 'td'])}>")

    def handle_data(self, text):
        if "pre" in self.open:
            self.found += text.replace("\n", "")
        elif "figcaption" not in self.open:
            self.found += "".join(text.split())


@pytest.fixture
def draw(page, site):
    page.goto(site)
    return lambda texts: page.evaluate(DRAW, texts)


def test_it_reads_what_markdown_it_does(draw):
    oracle = MarkdownIt("commonmark", {"html": False}).enable(["table", "strikethrough"])
    for text, (html, _) in zip(SAMPLES, draw(SAMPLES), strict=True):
        assert "".join(Outline(html).found) == "".join(Outline(oracle.render(text)).found), text


def test_where_it_differs_it_keeps_what_a_model_means(draw):
    cases = {
        "1. a\n  - b": "<ol 1><li >a<ul ><li >b<li ><ul ><li ><ol 1>",
        "\\(a_1 * b_2\\) $$x*y*z$$": "<p ><code >\\(a_1*b_2\\)<code ><code >$$x*y*z$$<code ><p >",
        "**注意：**这": "<p ><strong >注意：<strong >这<p >",
        "See https://a.test/b_c_.": "<p >See<a https://a.test/b_c>https://a.test/b_c<a >_.<p >",
        "![x](https://a.test/p.png)": "<p ><a https://a.test/p.png>Image:x<a ><p >",
        "[x](javascript:alert(1))": "<p >[x](javascript:alert(1))<p >",
    }
    assert ["".join(Outline(html).found) for html, _ in draw(list(cases))] == list(cases.values())


def test_random_text_keeps_its_letters_and_makes_only_harmless_elements(draw):
    pieces = [*"*_~`[]()<>|-#!\\$:\t  \n\n", "```\n", "**", "1. ", "- ", "> ", "\n|-|-|\n", "ж", "ю", "я"]
    pieces += ["](javascript:x)", "](https://a.test)", "<img src=x onerror=x>", "```js\n", '"', "/*"]
    rng = random.Random(25)
    texts = ["".join(rng.choices(pieces, k=rng.randrange(60))) for _ in range(5000)]
    for text, (html, _) in zip(texts, draw(texts), strict=True):
        Outline(html)
        shown = re.sub("<[^>]*>", "", html)
        assert re.findall("[жюя]", shown) == re.findall("[жюя]", text), text


def test_time_grows_with_the_text(draw):
    units = [
        "*a ",
        "a* ",
        "[",
        "[a](",
        "`a ``",
        "> ",
        "- ",
        "- a\n",
        "\\(",
        "$$a",
        "|a",
        " ",
        "http://a(",
        "<http://",
    ]
    units += ["a|b\n", "\n", "#", "/*", '"\\', "`", "a_", "."]
    starts = ["", "```js\n", "a|b\n-|-\n", "# http://a"]
    texts = [start + unit * (100_000 // len(unit)) + "x" for unit in units for start in starts]
    slow = [
        (text[:20], round(time)) for text, (_, time) in zip(texts, draw(texts), strict=True) if time > 3000
    ]
    assert not slow

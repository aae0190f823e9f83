"""`surefoot run` on a terminal, with a random model that has a token for each character and never stops."""

import json
import os
import re
import shutil
from pathlib import Path

import pexpect
import pytest
from test_calls import QUESTION, TEMPLATES, THOUGHT, Family, render, write_reciter

CRATES = Path(__file__).resolve().parents[3]
LEFT, UP, BACKSPACE = "\x1b[D", "\x1b[A", "\x7f"
# The tokens that the template adds to a first message.
FRAME = 7


@pytest.fixture
def chat(tmp_path):
    weights = CRATES / "engine/tests/models/fixtures/llama_3"
    for file in [
        weights / "model.safetensors",
        *CRATES.glob("surefoot/tests/library/fixtures/tokenizer*.json"),
    ]:
        shutil.copy(file, tmp_path)
    config = json.loads((weights / "config.json").read_text())
    config |= {"eos_token_id": None, "max_position_embeddings": 32768}
    (tmp_path / "config.json").write_text(json.dumps(config))

    def start(*flags, model=tmp_path):
        arguments = ["run", str(model), "--device", "cpu", "--threads", "1", *flags]
        variables = os.environ | {"TERM": "xterm", "NO_COLOR": "", "SUREFOOT_SETTINGS": ""}
        terminal = pexpect.spawn(os.environ["SUREFOOT_BINARY"], arguments, env=variables, encoding="utf-8")
        terminal.expect("/clear starts afresh")
        return terminal

    return start


def enter(terminal, keys, after="> "):
    """Types once the line editor has the terminal, which it shows by asking for bracketed paste."""
    terminal.expect_exact("\x1b[?2004h")
    terminal.expect_exact(after)
    terminal.send(keys)


def counts(terminal):
    """The tokens of the next prompt: all, and those that were cached."""
    terminal.expect(r"tokens: prompt (\d+)(?: \((\d+) cached\))?(?: at|,)")
    return tuple(int(count or 0) for count in terminal.match.groups())


def leaves(terminal):
    terminal.expect(pexpect.EOF)
    terminal.close()
    assert terminal.exitstatus == 0


def test_turns_reuse_the_cache_until_it_is_cleared(chat):
    terminal = chat("--max-tokens", "40")
    enter(terminal, "a" * 100 + "\r")
    assert counts(terminal) == (100 + FRAME, 0)
    enter(terminal, "more\r")
    prompt, cached = counts(terminal)
    assert prompt > 140 and cached >= 96
    enter(terminal, "/clear\r")
    enter(terminal, "more\r")
    assert counts(terminal)[0] == 4 + FRAME
    enter(terminal, "\x04")
    leaves(terminal)


def test_lines_can_be_edited_recalled_and_pasted(chat):
    terminal = chat("--max-tokens", "1")
    enter(terminal, f"abcdef{LEFT}{BACKSPACE}{BACKSPACE}\r")
    assert counts(terminal)[0] == 4 + FRAME
    enter(terminal, "/clear\r")
    enter(terminal, f"{UP}{UP}g\r")
    assert counts(terminal)[0] == 5 + FRAME
    enter(terminal, "/clear\r")
    enter(terminal, "\x1b[200~one\rtwo\x1b[201~\r")
    assert counts(terminal)[0] == 7 + FRAME
    enter(terminal, "")
    os.write(terminal.child_fd, b"caf\xe9 ")
    terminal.expect("not UTF-8")
    enter(terminal, "/exit\r")
    leaves(terminal)


def test_ctrl_c_stops_only_the_reply(chat):
    terminal = chat()
    for _ in range(2):
        enter(terminal, "Hello\r")
        terminal.expect_exact("\x1b[?2004l")
        terminal.expect(r"(?s).{50}")
        terminal.sendintr()
        terminal.expect(", stopped")
    enter(terminal, "\x03")
    terminal.expect("again to leave")
    enter(terminal, "\x03")
    leaves(terminal)


def test_a_full_context_offers_to_drop_the_oldest_turns(chat):
    terminal = chat("--max-tokens", "10", "--context", "128")
    for _ in range(2):
        enter(terminal, "a" * 40 + "\r")
        counts(terminal)
    enter(terminal, "b" * 30 + "\r")
    enter(terminal, "n\r", after="Drop the oldest 2 of 2 turns")
    enter(terminal, "b" * 30 + "\r")
    enter(terminal, "\r", after="Drop the oldest 2 of 2 turns")
    assert counts(terminal)[0] == 30 + FRAME
    # Dropping turns cannot help a message that is too long by itself.
    enter(terminal, "c" * 200 + "\r")
    terminal.expect("holds 128")
    enter(terminal, "/exit\r")
    leaves(terminal)


def test_an_image_goes_with_the_next_message_and_stays_in_the_cache(chat, tmp_path):
    image = shutil.copy(CRATES / "images/tests/fixtures/rgb.png", tmp_path / "a shot.png")
    terminal = chat("--max-tokens", "5", model=CRATES / "surefoot/tests/library/fixtures/vision/smolvlm")
    terminal.expect("/image FILE")
    enter(terminal, "Why? " * 40 + "\r")
    plain = counts(terminal)[0]
    enter(terminal, "/clear\r")
    enter(terminal, "/image absent.png\r")
    terminal.expect("cannot read the image absent.png")
    enter(terminal, f"/image '{image}' \r")
    terminal.expect("21x13")
    enter(terminal, "Why? " * 40 + "\r")
    first = counts(terminal)[0]
    enter(terminal, "more\r")
    second, cached = counts(terminal)
    assert plain < first < second < 2 * first and cached >= first // 64 * 64 > 0
    enter(terminal, "\x04")
    leaves(terminal)


def test_a_model_that_cannot_see_says_so_at_once(chat):
    terminal = chat("--max-tokens", "1")
    enter(terminal, f"/image {CRATES / 'images/tests/fixtures/rgb.png'}\r")
    terminal.expect("cannot see images")
    enter(terminal, "more\r")
    assert counts(terminal)[0] == 4 + FRAME
    enter(terminal, "\x04")
    leaves(terminal)


def test_three_quotes_span_lines_and_the_system_message_can_change(chat):
    terminal = chat("--max-tokens", "1")
    enter(terminal, "/help\r")
    for command in ["/system", "/set", "/file", "/save", "/load", '"""']:
        terminal.expect_exact(command)
    enter(terminal, '"""one\r')
    for line in ["", "/exit", '"""']:
        enter(terminal, line + "\r", after="... ")
    assert counts(terminal)[0] == len("one\n\n/exit") + FRAME
    enter(terminal, "/clear\r")
    enter(terminal, '"""never\r')
    enter(terminal, "\x03", after="... ")
    lengths = []
    for system in ["a", '"""a bc"""', '""']:
        for line in [f"/system {system}", "hi"]:
            enter(terminal, line + "\r")
        lengths.append(counts(terminal)[0])
        enter(terminal, "/clear\r")
    assert lengths[1] == lengths[0] + 3 and lengths[2] == 2 + FRAME < lengths[0]
    enter(terminal, "\x04")
    leaves(terminal)


def test_a_setting_changes_only_if_it_is_valid(chat):
    terminal = chat("--max-tokens", "2", "--top-p", "0.9")
    for line, answer in [
        ("/set max_tokens 5", "is now 5"),
        ("/set parameter temperature 0.7", "is now 0.7"),
        ("/set top-p 3", "error"),
        ("/set max_tokens many", "invalid value 'many'"),
        ("/set context 9", "no such setting"),
        ("/set seed", "a name and a value"),
        ("/set", r"(?s)max_tokens +5.*temperature +0\.7\b.*top_p +0\.9\b"),
        ("hi", "reply 5 "),
    ]:
        enter(terminal, line + "\r")
        terminal.expect(answer)
    enter(terminal, "\x04")
    leaves(terminal)


def test_a_conversation_with_a_file_and_an_image_is_saved_and_loaded(chat, tmp_path):
    notes, saved = tmp_path / "my notes.txt", tmp_path / "talk.json"
    notes.write_text("a\r\n```\r\nb\r\n", encoding="utf-16", newline="")
    flags = ["--max-tokens", "3", "--temperature", "0"]
    model = CRATES / "surefoot/tests/library/fixtures/vision/smolvlm"
    first = chat(*flags, model=model)
    for line in [
        f"/file {notes}",
        f"/file {CRATES / 'images/tests/fixtures/rgb.png'}",
        "Why?",
        f"/save {saved}",
    ]:
        enter(first, line + "\r")
    first.expect("is in")
    [question, answer] = json.loads(before := saved.read_text())["messages"]
    image, text = question["content"]
    assert text["text"] == "my notes.txt:\n````\na\n```\nb\n````\n\nWhy?" and answer["role"] == "assistant"
    assert image["image_url"]["url"].startswith("data:image/png;base64,")

    second = chat(*flags, model=model)
    enter(second, f"/load {notes}\r")
    second.expect("not one JSON document")
    enter(second, f"/load {saved}\r")
    for terminal in [first, second]:
        enter(terminal, "And?\r")
    assert counts(first)[0] == counts(second)[0]
    enter(second, f"/save {saved}\r")
    enter(second, "\r", after="Replace")
    enter(second, "\x04")
    leaves(second)
    assert saved.read_text() == before


def test_thinking_is_dimmed_and_the_answer_is_not(chat, tmp_path):
    folder, family = tmp_path / "thinker", Family("Qwen-Qwen3-0.6B", "<|im_end|>")
    folder.mkdir()
    source = (TEMPLATES / f"{family.template}.jinja").read_text()
    reply = f"<think>\n{THOUGHT}\n</think>\n\nDone."
    terminal = chat(model=write_reciter(folder, source, render(source, [QUESTION], None), reply, family))
    enter(terminal, QUESTION["content"] + "\r")
    terminal.expect_exact("\x1b[?2004l")
    terminal.expect_exact("\x1b[2mtokens:")
    dimmed = r"\x1b\[2m(.*?)\x1b\[0m"
    assert "".join(re.findall(dimmed, terminal.before)) == THOUGHT
    assert re.sub(dimmed, "", terminal.before).strip() == "Done."

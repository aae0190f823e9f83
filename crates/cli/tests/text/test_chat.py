"""`surefoot run` on a terminal, with a random model that has a token for each character and never stops."""

import json
import os
import shutil
from pathlib import Path

import pexpect
import pytest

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
        variables = os.environ | {"TERM": "xterm"}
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

"""A release of the binary in SUREFOOT_BINARY, made by packaging/pack and served on loopback."""

import functools
import http.server
import json
import os
import platform
import re
import shutil
import subprocess
import threading
import urllib.request
from pathlib import Path

import pexpect
import pytest

PACKAGING = Path(__file__).resolve().parents[4] / "packaging"
LINUX, WINDOWS = f"{platform.machine()}-unknown-linux-gnu", "x86_64-pc-windows-msvc"
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CAPITAL = "What is the capital of France?"


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    """Its address. Below `damaged`, a mirror has archives that are whole, and not the release's."""
    folder, stand_in = tmp_path_factory.mktemp("release"), tmp_path_factory.mktemp("files") / "surefoot.exe"
    pack = functools.partial(subprocess.run, check=True)
    pack([PACKAGING / "pack", "archive", folder, LINUX, os.environ["SUREFOOT_BINARY"]])
    stand_in.write_text("the binary")
    pack([PACKAGING / "pack", "archive", folder, WINDOWS, stand_in])
    stand_in.write_text("something else")
    pack([PACKAGING / "pack", "archive", folder / "damaged", WINDOWS, stand_in])
    other = shutil.copy("/bin/true", stand_in.with_name("surefoot"))
    pack([PACKAGING / "pack", "archive", folder / "damaged", LINUX, other])

    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=folder)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        address = f"http://127.0.0.1:{server.server_port}"
        pack([PACKAGING / "pack", "installers", folder, address])
        pack(["sha256sum", "--check", "--quiet", "SHA256SUMS"], cwd=folder)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield address
        server.shutdown()


class Newcomer:
    """Someone with an empty home folder, and neither Rust nor Python on the PATH."""

    def __init__(self, home):
        network = {name: value for name, value in os.environ.items() if re.search("(?i)proxy|ssl|_ca_", name)}
        self.home, self.variables = home, network | {"HOME": str(home), "TERM": "xterm"}
        self.variables["PATH"] = f"{home}/.local/bin:/usr/bin:/bin"

    def run(self, line, code=0, **variables):
        done = subprocess.run(
            ["sh", "-c", line],
            env=self.variables | variables,
            cwd=self.home,
            input="",
            capture_output=True,
            text=True,
        )
        assert done.returncode == code, done.stderr
        return done.stdout + done.stderr

    def terminal(self, line):
        return pexpect.spawn("sh", ["-c", f"exec {line}"], env=self.variables, encoding="utf-8", timeout=120)

    def files(self):
        return {
            str(it.relative_to(self.home)): it.stat().st_size for it in self.home.rglob("*") if it.is_file()
        }


@pytest.fixture
def user(tmp_path):
    (tmp_path / "Some One").mkdir()
    return Newcomer(tmp_path / "Some One")


def test_from_an_empty_home_through_a_chat_and_a_server_and_back(user, release):
    assert "Installed surefoot" in user.run(f"curl -fsSL {release}/install.sh | sh")
    assert list(user.files()) == [".local/bin/surefoot"]
    assert MODEL in user.run("surefoot")

    server = user.terminal("surefoot serve --port 0")
    server.expect(r"listening on (http://\S+) ")
    address = server.match[1]

    def ask(route, body=None):
        request = urllib.request.Request(
            address + route, body and json.dumps(body).encode(), {"Content-Type": "application/json"}
        )
        return json.load(urllib.request.urlopen(request))

    assert ask("/v1/models")["data"] == []
    assert "downloaded" in user.run(f"surefoot pull {MODEL}")
    assert "up to date" in user.run("surefoot pull smollm2-135m-instruct")
    assert MODEL in user.run("surefoot list")

    chat = user.terminal("surefoot run smollm2-135m-instruct")
    for keys, answer in [(CAPITAL, "Paris"), ("/help", "/save"), ("/exit", pexpect.EOF)]:
        chat.expect_exact("\x1b[?2004h")
        chat.send(keys + "\r")
        chat.expect(answer)
    assert chat.wait() == 0

    assert [model["id"] for model in ask("/v1/models")["data"]] == [MODEL]
    body = {
        "model": "smollm2-135m-instruct",
        "messages": [{"role": "user", "content": CAPITAL}],
        "temperature": 0,
    }
    assert "Paris" in ask("/v1/chat/completions", body)["choices"][0]["message"]["content"]

    removing = user.terminal("surefoot remove smollm2-135m-instruct")
    removing.expect("Delete .* and free")
    removing.send("y\r")
    removing.expect("removed")
    assert removing.wait() == 0 and ask("/v1/models")["data"] == []
    assert [name for name, size in user.files().items() if size > 100_000] == [".local/bin/surefoot"]
    server.terminate(force=True)


def test_an_archive_with_another_checksum_leaves_the_old_binary(user, release):
    user.run(f"curl -fsSL {release}/install.sh | sh")
    before = user.files()
    for mirror, words in [("damaged", "wrong checksum"), ("missing", "cannot be downloaded")]:
        told = user.run(
            f"curl -fsSL {release}/install.sh | sh", 1, SUREFOOT_DOWNLOAD_URL=f"{release}/{mirror}"
        )
        assert words in told and user.files() == before


def test_powershell_installs_only_what_has_the_checksum(user, release):
    folder = user.home / "My [Programs]"
    line = f"{shutil.which('pwsh')} -NoProfile -Command 'irm {release}/install.ps1 | iex'"
    variables = {"SUREFOOT_INSTALL_DIR": str(folder), "DOTNET_SYSTEM_GLOBALIZATION_INVARIANT": "1"}
    variables |= {"POWERSHELL_TELEMETRY_OPTOUT": "1", "PATH": os.environ["PATH"]}
    for _ in range(2):
        assert "Installed" in user.run(line, **variables)
    assert "checksum" in user.run(line, 1, SUREFOOT_DOWNLOAD_URL=f"{release}/damaged", **variables)
    assert [(file.name, file.read_text()) for file in folder.iterdir()] == [("surefoot.exe", "the binary")]


def test_systemd_takes_the_unit(tmp_path):
    unit = (PACKAGING / "surefoot.service").read_text()
    (tmp_path / "surefoot.service").write_text(
        unit.replace("/usr/local/bin/surefoot", os.environ["SUREFOOT_BINARY"])
    )
    done = subprocess.run(["systemd-analyze", "verify", tmp_path / "surefoot.service"], capture_output=True)
    assert (done.returncode, done.stderr) == (0, b"")

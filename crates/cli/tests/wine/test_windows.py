"""The Windows binary in SUREFOOT_BINARY, under Wine, with a real model."""

import contextlib
import json
import os
import re
import shutil
import signal
import subprocess
import urllib.request
from pathlib import Path

import pexpect
import pytest

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CAPITAL = "What is the capital of France?"
HERE = Path(__file__).parent


def windows(path):
    return "Z:" + str(path).replace("/", "\\")


class Machine:
    """A user whose folders have spaces in their names."""

    def __init__(self, home, mirror):
        self.home, self.cache, self.binary = home, home / "hub cache", home / "My Programs/surefoot.exe"
        self.binary.parent.mkdir()
        shutil.copy(os.environ["SUREFOOT_BINARY"], self.binary)
        self.variables = {
            name: value for name, value in os.environ.items() if not re.match("HF_|TERM", name)
        } | {
            "HF_ENDPOINT": mirror,
            "HF_HUB_CACHE": windows(self.cache),
            "SUREFOOT_CACHE_DIR": windows(home / "own cache"),
            "LANG": "C.UTF-8",
        }

    def start(self, *arguments, **variables):
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        command = ["wine64", self.binary, *arguments]
        return subprocess.Popen(command, env=self.variables | variables, cwd=self.home, text=True, **pipes)

    def run(self, *arguments, code=0, **variables):
        process = self.start(*arguments, **variables)
        output, told = process.communicate(timeout=600)
        assert process.returncode == code, told
        return output, told

    def json(self, *arguments, **variables):
        return json.loads(self.run(*arguments, "--json", **variables)[0])

    def terminal(self, *arguments, **variables):
        command, variables = [str(self.binary), *arguments], self.variables | variables
        return pexpect.spawn("wine64", command, env=variables, encoding="utf-8", dimensions=(50, 200))

    def snapshot(self):
        return next(self.cache.glob("*/snapshots/*"))


@pytest.fixture(scope="module")
def machine(tmp_path_factory, mirror):
    machine = Machine(tmp_path_factory.mktemp("Some One é"), mirror)
    machine.first = machine.run(
        "run", MODEL, "Why is the sky blue?", "--temperature", "0", "--max-tokens", "48"
    )
    return machine


def test_the_readmes_command_downloads_and_answers(machine):
    answer, told = machine.first
    assert "blue" in answer and "device: cpu" in told and "\x1b" not in answer + told


def test_a_cache_without_symbolic_links_is_used_updated_and_emptied(machine, tmp_path):
    weights = machine.snapshot() / "model.safetensors"
    assert weights.is_file() and not weights.is_symlink()
    assert sum(file.stat().st_size for file in machine.cache.rglob("*")) < 1.1 * weights.stat().st_size
    assert "Paris" in machine.json("run", "smollm2-135m-instruct", CAPITAL, HF_HUB_OFFLINE="1")["text"]
    assert not machine.json("pull", MODEL)["updated"]

    copy = shutil.copytree(machine.cache, tmp_path / "copy")
    assert (
        machine.json("remove", MODEL, "--yes", HF_HUB_CACHE=windows(copy))["freed"] > weights.stat().st_size
    )
    assert not list(copy.glob("models--*"))


def test_paths_may_have_spaces_and_backslashes(machine):
    shutil.copytree(machine.snapshot(), machine.home / "My Models/small one")
    machine.run(
        "quantize", ".\\My Models\\small one\\", "--to", "q8_0", "--output", "My Models\\smäll q8.gguf"
    )
    file = windows(machine.home / "My Models/smäll q8.gguf")
    assert "Paris" in machine.json("run", file, CAPITAL)["text"]
    assert len([it for it in machine.json("list", "My Models")["models"] if it["source"] == "folder"]) == 2

    settings = machine.home / "my settings.toml"
    settings.write_text(f"\ufeff[models.small]\r\nmodel = '{file}'\r\ncontext = 300\r\n")
    assert machine.json("run", "small", CAPITAL, SUREFOOT_SETTINGS=windows(settings))["context"] == 300


def test_serve_answers_until_ctrl_c(machine):
    with machine.start("serve", "--port", "0") as server:
        try:
            found = next(filter(None, (re.search(r"listening on (http://\S+)", it) for it in server.stderr)))
            body = {"model": "smollm2-135m-instruct", "messages": [{"role": "user", "content": CAPITAL}]}
            request = urllib.request.Request(
                f"{found[1]}/v1/chat/completions",
                json.dumps(body).encode(),
                {"Content-Type": "application/json"},
            )
            assert "Paris" in json.load(urllib.request.urlopen(request))["choices"][0]["message"]["content"]
            server.send_signal(signal.SIGINT)
            assert server.wait(timeout=30) == 130
        finally:
            server.kill()


def test_ctrl_c_stops_a_reply_and_the_chat_goes_on(machine):
    terminal = machine.terminal("run", MODEL, "--temperature", "0", "--threads", "1")
    terminal.expect("afresh")
    terminal.send("Tell me a very long story.\r")
    terminal.expect(" (was|lived|the) ")
    terminal.sendintr()
    terminal.expect("tokens:")
    terminal.send("/clear\r")
    terminal.expect("cleared")
    terminal.send(CAPITAL + "\r")
    terminal.expect("Paris")
    terminal.expect("tokens:")
    terminal.send("/exit\r")
    terminal.expect(pexpect.EOF)
    terminal.close()
    assert terminal.exitstatus == 0


def test_an_old_console_gets_no_escape_codes(machine, tmp_path):
    def styles(**variables):
        """Wine's console moves the cursor with codes of its own, and passes those of the program on."""
        commands = [["devices"], ["run", "no such/model"], ["run", MODEL, CAPITAL], ["--help"]]
        commands.append(["quantize", MODEL, "--to", "q8_0", "--output", windows(tmp_path / "a.gguf")])
        shown = [machine.terminal(*command, **variables).read() for command in commands]
        return [re.findall(r"\[(?:[012]|2K|\?2004h)m?(?!\d|;|C|D|A|B|J)", text) for text in shown]

    assert any(styles())
    assert not any(styles(OLD_CONSOLE="1"))


def test_ctrl_c_leaves_no_draft(machine, tmp_path):
    with machine.start(
        "quantize", MODEL, "--to", "q4_k_m", "--output", windows(tmp_path / "a.gguf")
    ) as process:
        while not list(tmp_path.iterdir()):
            assert process.poll() is None
        process.send_signal(signal.SIGINT)
        assert process.wait(timeout=30) == 130
    assert not list(tmp_path.iterdir())


def test_a_model_is_right_through_vulkan_and_through_dx12_whose_shaders_are_kept(machine):
    def verify(route):
        model = HERE.parents[2] / "engine/tests/models/fixtures/llama_3"
        assert machine.json("verify", windows(model), "--device", route, "--length", "24")["ok"]
        return {file: file.stat().st_mtime_ns for file in machine.home.glob("own cache/dx12/*")}

    verify("vulkan:0")
    kept = verify("dx12:0")
    assert len(kept) > 5 and verify("dx12:0") == kept


@contextlib.contextmanager
def faulty(library, *flags):
    subprocess.run(
        ["x86_64-w64-mingw32-gcc", "-shared", *flags, "-o", library, HERE / "faulty.c"], check=True
    )
    try:
        yield
    finally:
        library.unlink()


def test_no_library_is_loaded_from_the_current_folder(machine):
    for folder, is_loaded in [(machine.binary.parent, True), (machine.home, False)]:
        with faulty(folder / "dxcompiler.dll"):
            assert ("crashed" in machine.run("devices")[0]) == is_loaded


@pytest.mark.parametrize(("flags", "words"), [([], "crashed"), (["-DHANGS"], "hung")])
def test_a_faulty_driver_is_probed_in_a_process_of_its_own(machine, flags, words):
    with faulty(Path(os.environ["WINEPREFIX"]) / "drive_c/windows/system32/nvcuda.dll", *flags):
        listing = machine.json("devices", SUREFOOT_PROBE_TIMEOUT="5")
    [broken] = [it["problem"] for it in listing["devices"] if it["status"] == "broken"]
    assert listing["selected"] == "cpu" and "CUDA" in str(broken) and words in str(broken)

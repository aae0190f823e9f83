"""The real Codex and Claude Code, set up as the manual says, on models that recite their calls."""

import json
import os
import re
import socket
import subprocess
import urllib.request
from pathlib import Path

import pytest
import scripted
from conftest import KEY, serve

DOCS = Path(__file__).resolve().parents[4] / "docs"
MANUALS_MODEL, MANUALS_CONTEXT = "Qwen/Qwen3.5-4B", "262144"
# These models have a token for each byte.
CONTEXT = 65536
PATCH = "*** Begin Patch\n*** Update File: note.txt\n@@\n-Hello, wrold.\n+Hello, \"wörld\".\n*** End Patch\n"
EDITED = 'Hello, "wörld".\n'

# The assistant has done its work once it has had a tool's result, whatever the agent adds after that.
TEMPLATE = scripted.TAGGED_TEMPLATE.replace(
    'messages[-1].role == "tool"', 'not tools or messages | selectattr("role", "eq", "tool") | list'
).replace("enable_thinking is false", "false")


@pytest.fixture(autouse=True)
def only_loopback():
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "run these through .ci/agents"


@pytest.fixture
def project(tmp_path):
    (tmp_path / "project").mkdir()
    (tmp_path / "project/note.txt").write_text("Hello, wrold.\n")
    return tmp_path / "project"


def serve_caller(project, model, tool, arguments):
    """A server whose one model calls `tool`, in two pieces."""
    text = json.dumps(arguments, ensure_ascii=False)
    folder = project.parent / "models"
    folder.mkdir()
    scripted.write(folder / model, TEMPLATE, scripted.calling(tool, text[:30], text[30:]), CONTEXT)
    return serve(folder, "--api-key", KEY)


def settings(page, language, address, model):
    """The first block of that language on a page of the manual, for this server."""
    block = re.search(f"```{language}\n(.*?)```", (DOCS / page).read_text(), re.DOTALL)[1]
    for theirs, ours in [("http://127.0.0.1:8080", address), (MANUALS_MODEL, model), (MANUALS_CONTEXT, CONTEXT)]:
        assert theirs in block
        block = block.replace(theirs, str(ours))
    return block


def run(project, *command, prompt, **variables):
    variables |= {"PATH": os.environ["PATH"], "HOME": str(project.parent)}
    return subprocess.run(command, cwd=project, env=variables, input=prompt, capture_output=True, text=True, timeout=300)


def codex(project, address, model, *command, prompt="Correct note.txt."):
    (project.parent / ".codex").mkdir(exist_ok=True)
    config = settings("codex.md", "toml", address, model) + 'env_key = "SUREFOOT_API_KEY"\n'
    (project.parent / ".codex/config.toml").write_text(config)
    flags = ["--skip-git-repo-check", "--dangerously-bypass-approvals-and-sandbox"]
    return run(project, "codex", "exec", *command, *flags, "-", prompt=prompt, SUREFOOT_API_KEY=KEY)


def claude(project, address, *flags, prompt="Correct note.txt."):
    lines = settings("claude-code.md", "sh", address, "local").replace("=unused", f"={KEY}").strip()
    command = ["bash", "-c", f'{lines} "$@"', "-", "--print", "--allowedTools", "Bash", *flags]
    return run(project, *command, prompt=prompt)


def total(address, name):
    request = urllib.request.Request(f"{address}/metrics", headers={"x-api-key": KEY})
    lines = urllib.request.urlopen(request).read().decode().splitlines()
    return sum(int(line.split()[-1]) for line in lines if line.startswith(f"surefoot_{name}"))


def assert_edited(project, address, done):
    assert (done.returncode, done.stdout.strip()) == (0, "It is done."), done.stderr
    assert (project / "note.txt").read_text() == EDITED
    # Of two prompts, the second had nearly all of the first from the cache.
    assert total(address, "cached_tokens_total") > 0.47 * total(address, "prompt_tokens_total")


@pytest.mark.parametrize(
    ("model", "tool", "arguments"),
    [
        ("local", "exec_command", {"cmd": f"apply_patch <<'END'\n{PATCH}END"}),
        # Codex gives its tool of free text only to a model whose name it knows.
        ("gpt-5.5", "apply_patch", {"input": PATCH}),
    ],
)
def test_codex_edits_a_file(project, model, tool, arguments):
    with serve_caller(project, model, tool, arguments) as (_, address):
        assert_edited(project, address, codex(project, address, model))


def test_claude_code_edits_a_file(project):
    with serve_caller(project, "local", "Bash", {"command": f"echo '{EDITED.strip()}' > note.txt"}) as (_, address):
        assert_edited(project, address, claude(project, address))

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
CONTEXT = 100_000
PATCH = '*** Begin Patch\n*** Update File: note.txt\n@@\n-Hello, wrold.\n+Hello, "wörld".\n*** End Patch\n'
EDITED = 'Hello, "wörld".\n'
CODEX_CALL = ("exec_command", {"cmd": f"apply_patch <<'END'\n{PATCH}END"})
CLAUDE_CALL = ("Bash", {"command": f"echo '{EDITED.strip()}' > note.txt"})

# The assistant has done its work once it has had a tool's result, or Codex's summary of one.
IS_DONE = 'messages | selectattr("role", "eq", "tool") | list or "produced a summary" in messages | tojson'
TEMPLATE = scripted.TAGGED_TEMPLATE.replace('messages[-1].role == "tool"', IS_DONE)
TEMPLATE = TEMPLATE.replace("enable_thinking is false", "false")


@pytest.fixture(autouse=True)
def only_loopback():
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "run these through .ci/agents"


@pytest.fixture
def project(tmp_path):
    (tmp_path / "project").mkdir()
    (tmp_path / "project/note.txt").write_text("Hello, wrold.\n")
    return tmp_path / "project"


def serve_caller(project, model, tool, arguments, context=CONTEXT):
    """A server whose one model calls `tool`, in two pieces."""
    text = json.dumps(arguments, ensure_ascii=False)
    folder = project.parent / "models"
    folder.mkdir()
    scripted.write(folder / model, TEMPLATE, scripted.calling(tool, text[:30], text[30:]), context)
    return serve(folder, "--api-key", KEY, "--context", str(context))


def settings(page, language, address, model, context):
    """The first block of that language on a page of the manual, for this server."""
    block = re.search(f"```{language}\n(.*?)```", (DOCS / page).read_text(), re.DOTALL)[1]
    for theirs, ours in [
        ("http://127.0.0.1:8080", address),
        (MANUALS_MODEL, model),
        (MANUALS_CONTEXT, context),
    ]:
        assert theirs in block
        block = block.replace(theirs, str(ours))
    return block


def run(project, *command, prompt, **variables):
    # Codex does not install its helpers in a home that lies within the folder of temporary files.
    (project.parent / "temporary").mkdir(exist_ok=True)
    variables |= {"PATH": os.environ["PATH"], "HOME": project.parent, "TMPDIR": project.parent / "temporary"}
    return subprocess.run(
        command, cwd=project, env=variables, input=prompt, capture_output=True, text=True, timeout=180
    )


def codex(project, address, model, prompt="Correct note.txt.", context=CONTEXT):
    (project.parent / ".codex").mkdir(exist_ok=True)
    config = settings("codex.md", "toml", address, model, context) + 'env_key = "SUREFOOT_API_KEY"\n'
    (project.parent / ".codex/config.toml").write_text(config)
    flags = ["--skip-git-repo-check", "--dangerously-bypass-approvals-and-sandbox"]
    return run(project, "codex", "exec", *flags, "-", prompt=prompt, SUREFOOT_API_KEY=KEY)


def claude(project, address, *flags, prompt="Correct note.txt.", context=CONTEXT):
    lines = settings("claude-code.md", "sh", address, "local", context).replace("=unused", f"={KEY}").strip()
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
        ("local", *CODEX_CALL),
        # Codex gives its tool of free text only to a model whose name it knows.
        ("gpt-5.5", "apply_patch", {"input": PATCH}),
    ],
)
def test_codex_edits_a_file(project, model, tool, arguments):
    with serve_caller(project, model, tool, arguments) as (_, address):
        assert_edited(project, address, codex(project, address, model))


def test_claude_code_edits_a_file(project):
    with serve_caller(project, "local", *CLAUDE_CALL) as (_, address):
        assert_edited(project, address, claude(project, address))


def transcripts(project, folder):
    return "".join(file.read_text() for file in (project.parent / folder).rglob("*.jsonl"))


def test_codex_compacts_as_its_context_fills_and_knows_the_error_for_a_full_one(project):
    with serve_caller(project, "local", *CODEX_CALL) as (_, address):
        # Its instructions and tools alone nearly fill this.
        done = codex(project, address, "local", context=38_000)
        assert done.returncode == 0 and '"type":"compacted"' in transcripts(project, ".codex"), done.stderr
        codex(project, address, "local", prompt="x" * CONTEXT)
        assert '"codex_error_info":"context_window_exceeded"' in transcripts(project, ".codex")


def test_claude_code_compacts_when_a_prompt_is_refused_as_too_long(project):
    with serve_caller(project, "local", *CLAUDE_CALL, context=60_000) as (_, address):
        for flags, compacts in [([], False), (["--continue"], True)]:
            done = claude(project, address, *flags, prompt="Words. " * 1200, context=1_000_000)
            assert (done.returncode, done.stdout.strip()) == (0, "It is done."), done.stderr
            assert ("compact_boundary" in transcripts(project, ".claude")) == compacts

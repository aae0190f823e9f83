"""The flags of `serve` that say how replies are sampled and where prompts are kept."""

import os
import subprocess
from pathlib import Path

import ollama
import pytest
from conftest import connect, serve

SETTINGS = {"temperature": 1.5, "top_k": 20, "top_p": 0.95, "min_p": 0.01, "seed": 7}
SETTINGS |= {"repeat_penalty": 1.3, "presence_penalty": 0.5, "frequency_penalty": 0.5}


def test_a_flag_is_the_default_and_a_request_goes_before_it(models: Path, address: str) -> None:
    def drawn(address: str, **given: float) -> str:
        reply = connect(address).completions.create(
            model="random", prompt="a", max_tokens=200, extra_body=given
        )
        return reply.choices[0].text

    flags = [f"--{name.replace('_', '-')}={value}" for name, value in SETTINGS.items()]
    with serve(models, *flags) as (_, flagged):
        usual = drawn(flagged)
        assert usual == drawn(address, **SETTINGS)
        assert (
            usual
            == ollama.Client(flagged).generate("random", "a", raw=True, options={"num_predict": 200}).response
        )
        for own in [{"temperature": 0}, {"seed": 8}, {"frequency_penalty": 0}, {"top_k": 2}]:
            assert usual != drawn(flagged, **own) == drawn(address, **SETTINGS | own)


@pytest.mark.parametrize(
    "flag",
    ["--temperature=-1", "--top-p=2", "--presence-penalty=101", "--host-cache=20", "--prompt-cache-size=1GB"],
)
def test_a_bad_value_is_refused_at_the_start(models: Path, flag: str) -> None:
    command = [os.environ["SUREFOOT_BINARY"], "serve", models, "--port", "0", flag]
    ended = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert ended.returncode == 2 and flag.split("=")[0].strip("-").replace("-", " ") in ended.stderr.replace(
        "-", " "
    )


@pytest.mark.parametrize(("size", "is_kept"), [("100MB", True), ("1kB", False)])
def test_a_prompt_outlasts_a_restart_if_the_folder_may_hold_it(
    models: Path, tmp_path: Path, size: str, is_kept: bool
) -> None:
    def cached() -> int:
        flags = ["--prompt-cache", tmp_path, "--prompt-cache-size", size, "--host-cache", "0"]
        with serve(models, *flags) as (process, address):
            usage = connect(address).completions.create(model="tagged", prompt="a" * 1500, max_tokens=1).usage
            process.terminate()
            assert process.wait(60) == 0
        return usage.prompt_tokens_details.cached_tokens

    assert cached() == 0 and (cached() > 1400) == is_kept

#!/usr/bin/env python3
"""Check that llama.cpp gives transformers' logits on the very GGUF files that the model tests read.

Records each file's divergence and SHA-256 in llama_cpp.tsv beside them; a test fails if a file is not
the one recorded. With --surefoot, llama.cpp must also give those logits on what `surefoot quantize`
writes from each family's safetensors. Needs numpy, gguf and llama-cpp-python.
"""

import argparse
import hashlib
import json
import subprocess
import tempfile
from pathlib import Path

import numpy as np
from judge import gguf_bound, llama_cpp_logits, mean_kl, silent_llama_cpp

FIXTURES = Path(__file__).parents[1] / "crates/engine/tests/models/fixtures"


def divergence(folder: Path, path: Path) -> float:
    """llama.cpp's on the file at `path`, from the logits in `folder`. Exits if it is past the bound."""
    bound = gguf_bound(path)
    [actual] = llama_cpp_logits(path, [json.loads((FIXTURES / "tokens.json").read_bytes())])
    found = mean_kl(np.fromfile(folder / "logits.f32", "<f4").reshape(actual.shape), actual)
    if not found < bound:
        raise SystemExit(f"{folder.name}: llama.cpp has a mean KL of {found:.1e} on {path}, past {bound}")
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--surefoot", help="the binary")
    args = parser.parse_args()

    folders = sorted({path.parent for path in FIXTURES.glob("*/*.gguf")})
    lines = [
        f"# llama-cpp-python {silent_llama_cpp().__version__} against transformers",
        "model\tmean KL\tSHA-256 of the GGUF file, or of its parts end to end",
    ]
    for folder in folders:
        parts = sorted(folder.glob("*.gguf"))
        digest = hashlib.sha256(b"".join(part.read_bytes() for part in parts)).hexdigest()
        lines.append(f"{folder.name}\t{divergence(folder, parts[0]):.1e}\t{digest}")
    (FIXTURES / "llama_cpp.tsv").write_text("\n".join(lines) + "\n", encoding="utf-8")
    print(*lines, sep="\n")

    for folder in folders:
        if args.surefoot and (folder / "config.json").exists():
            with tempfile.TemporaryDirectory() as scratch:
                ours = Path(scratch, "ours.gguf")
                command = [args.surefoot, "quantize", folder, "--to", "f16", "--output", ours]
                subprocess.run(command, check=True, capture_output=True)
                print(f"{folder.name}, written by Surefoot\t{divergence(folder, ours):.1e}")


if __name__ == "__main__":
    main()

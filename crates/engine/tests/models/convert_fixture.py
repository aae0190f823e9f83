#!/usr/bin/env python3
"""Run llama.cpp's own converter on a test model, which has no tokenizer.

python convert_fixture.py LLAMA_CPP_SOURCE FOLDER --outfile FILE
"""

import importlib
import json
import runpy
import sys
from pathlib import Path
from typing import Any


def set_no_vocabulary(model: Any) -> None:
    """Without tokens llama.cpp needs their number, which the converter writes for some families alone."""
    if unpadded := model.hparams.get("unpadded_vocab_size"):
        # That number is the padded one here, so only a list of tokens can give the other.
        model.gguf_writer.add_tokenizer_model("llama")
        model.gguf_writer.add_token_list(["<unk>", "<s>", "</s>", *map(str, range(3, unpadded))])
        model.gguf_writer.add_token_scores([0.0] * unpadded)
        model.gguf_writer.add_token_types([2, 3, 3] + [1] * (unpadded - 3))
        return
    model._set_vocab_none()
    model.gguf_writer.add_vocab_size(model.hparams["vocab_size"])


def main() -> None:
    source, folder = map(Path, sys.argv[1:3])
    # The converter needs its own copy of gguf, which is newer than PyPI's.
    sys.path[:0] = [str(source), str(source / "gguf-py")]
    [architecture] = json.loads((folder / "config.json").read_bytes())["architectures"]
    conversion = importlib.import_module("conversion")
    conversion.get_model_class(architecture).set_vocab = set_no_vocabulary
    load = conversion.ModelBase.load_hparams

    def load_renamed(*args: Any, **options: Any) -> Any:
        """The converter knows Qwen4's attention by its older name, or else leaves the indexer out."""
        return json.loads(json.dumps(load(*args, **options)).replace("indexed_attention", "full_attention"))

    if architecture.startswith("Qwen4"):
        conversion.ModelBase.load_hparams = staticmethod(load_renamed)
    del sys.argv[1]
    runpy.run_path(str(source / "convert_hf_to_gguf.py"), run_name="__main__")


if __name__ == "__main__":
    main()

"""Records the ids of transformers for further published pre-tokenizers, each over the vocabulary of gpt-2/.

pip install transformers sentencepiece protobuf gguf
python make_pre_tokenizers.py
"""

import json
from typing import Any

from make_tokenizers import CONTRACTIONS, FOLDER, LEAD, PATTERNS, SPACES, TEXTS, UNSEEN, plain_pattern
from tokenizers import Regex, Tokenizer, normalizers
from tokenizers import pre_tokenizers as cutters
from transformers import PreTrainedTokenizerFast

BYTES, GPT_2 = (cutters.ByteLevel(False, use_regex=it) for it in [False, True])
DIGITS, PUNCTUATION = cutters.Digits(individual_digits=True), cutters.Punctuation("contiguous")
THREE_DIGITS = r"\p{N}{1,3}"
LFM_2_5 = (
    rf"'(?i:[sdmt]|ll|ve|re)|{LEAD}\p{{L}}+|{THREE_DIGITS}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*"
    r"|\s*[\r\n]|\s+(?!\S)|\s"
)
DEEPSEEK_V3 = (
    r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+|"""
    r"[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*" + SPACES
)
SEED_CODER = rf"{CONTRACTIONS}|{LEAD}\p{{L}}+|\p{{N}}{{1}}| ?[^\s\p{{L}}\p{{N}}\r\n]+{SPACES}"


def unescaped(pattern: str) -> str:
    return pattern.replace(r"\r", "\r").replace(r"\n", "\n")


STEPS: dict[str, list[Any]] = {
    "lfm2": [LFM_2_5, BYTES],
    "llama4": [PATTERNS["gpt-4o"], BYTES],
    "mpt": [GPT_2],
    "command-r": [DIGITS, GPT_2],
    "falcon": [PUNCTUATION, GPT_2, cutters.Digits(), "[0-9][0-9][0-9]"],
    "falcon3": [PUNCTUATION, GPT_2, DIGITS],
    "deepseek-coder": ["[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", "[一-龥\u0800-一가-\ud7ff]+", DIGITS, BYTES],
    "deepseek-v3": [THREE_DIGITS, "[一-龥\u3040-ゟ゠-ヿ]+", unescaped(DEEPSEEK_V3), BYTES],
    "minicpm5": [THREE_DIGITS, plain_pattern(r"\p{N}+"), BYTES],
    "seed-coder": [unescaped(SEED_CODER), BYTES],
    "ufakzeka": [plain_pattern(r"\p{N}").removeprefix(f"{CONTRACTIONS}|"), BYTES],
    "viking": [r" ?[^(\s|[.,!?…。，、।۔،])]+", DIGITS, BYTES],
}


def record(name: str, steps: list[Any]) -> dict[str, Any]:
    tokenizer = Tokenizer.from_file(str(FOLDER / "gpt-2/tokenizer.json"))
    steps = [cutters.Split(Regex(it), "isolated") if isinstance(it, str) else it for it in steps]
    tokenizer.pre_tokenizer = cutters.Sequence(steps)
    tokenizer.normalizer = normalizers.NFC() if name in ("mpt", "command-r") else None
    tokenizer.model.ignore_merges = name in ("lfm2", "llama4", "minicpm5")
    file, oracle = json.loads(tokenizer.to_str()), PreTrainedTokenizerFast(tokenizer_object=tokenizer)
    row = {"name": name, "ignore_merges": tokenizer.model.ignore_merges}
    row |= {part: file[part] for part in ["normalizer", "pre_tokenizer"]}
    return row | {"ids": [oracle.encode(text) for text in TEXTS + UNSEEN]}


if __name__ == "__main__":
    lines = [json.dumps(record(name, steps), separators=(",", ":")) + "\n" for name, steps in STEPS.items()]
    (FOLDER / "pre_tokenizers.jsonl").write_text("".join(lines))

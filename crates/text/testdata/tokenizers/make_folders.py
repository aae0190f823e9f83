"""Writes each kind of vocabulary file, and what AutoTokenizer makes of folders that have them.

    pip install transformers sentencepiece protobuf gguf tiktoken
    python make_folders.py

Each line of folders/expected.jsonl has a folder's files: JSON in place, or the path of a file here.
"""

import base64
import json
import os
import shutil
import tempfile
from pathlib import Path
from typing import Any

from make_tokenizers import FOLDER, learn_pieces
from transformers import AutoTokenizer
from transformers.convert_slow_tokenizer import bytes_to_unicode

Json = dict[str, Any]

TEXTS = [
    "",
    "Hello world",
    " Hello,  world!   It's 4444 camelCase\n\n cafe\u0301 ﬁn ꙮ ",
    "<s>one</s> two<turn> <tool>three <unk><mask> <new> [SEP]<NEW>x[user] end",
]
PAIR = ("Hello", "world")
NO_FLAGS = dict.fromkeys(["lstrip", "rstrip", "single_word", "normalized"], False)


def write_vocabularies() -> None:
    folder = FOLDER / "folders"
    folder.mkdir(exist_ok=True)
    model = json.loads((FOLDER / "gpt-2/tokenizer.json").read_text())["model"]
    size = len(model["vocab"])
    marks = {name: size + at for at, name in enumerate(["<s>", "</s>", "<unk>", "<pad>", "<mask>"])}
    (folder / "vocab.json").write_text(json.dumps(model["vocab"] | marks, ensure_ascii=False))
    (folder / "merges.txt").write_text("#version: 0.2\n" + "".join(f"{a} {b}\n" for a, b in model["merges"]))

    byte_of = {character: byte for byte, character in bytes_to_unicode().items()}
    ranked = [base64.b64encode(bytes(map(byte_of.__getitem__, text))).decode() for text in model["vocab"]]
    (folder / "tiktoken.model").write_text("".join(f"{text} {rank}\n" for rank, text in enumerate(ranked)))
    split = json.loads((FOLDER / "tekken/tokenizer.json").read_text())["pre_tokenizer"]["pretokenizers"][0]
    sizes = {"default_vocab_size": size - 20, "default_num_special_tokens": 8}
    special = ["<unk>", "<s>", "</s>", "<turn>"]
    tekken = {
        "config": {"pattern": split["pattern"]["Regex"], **sizes},
        "vocab": [{"token_bytes": text} for text in ranked],
        "special_tokens": [{"rank": rank, "token_str": text} for rank, text in enumerate(special)],
    }
    (folder / "tekken.json").write_text(json.dumps(tekken, separators=(",", ":")))

    words = json.loads((FOLDER / "bert-cased/tokenizer.json").read_text())["model"]["vocab"]
    (folder / "vocab.txt").write_text("".join(f"{word}\n" for word in sorted(words, key=words.__getitem__)))

    marked = {"control_symbols": ["<turn>"], "user_defined_symbols": ["[user]"]}
    like_llama = {"model_type": "bpe", "vocab_size": 520, "byte_fallback": True}
    like_llama |= {"normalization_rule_name": "identity", "remove_extra_whitespaces": False}
    with tempfile.NamedTemporaryFile("w") as rules:
        rules.write("FB01\t66 69\nA\t20\n")
        rules.flush()
        models: dict[str, Json] = {
            "bpe": like_llama | marked,
            "tidy": {"model_type": "bpe", "vocab_size": 250, "normalization_rule_tsv": rules.name},
            "unigram": {"vocab_size": 200, "normalization_rule_tsv": rules.name} | marked,
        }
        for name, settings in models.items():
            pieces, _ = learn_pieces(**settings)
            pieces.normalizer_spec.ClearField("normalization_rule_tsv")
            (folder / f"{name}.model").write_bytes(pieces.SerializeToString())


def folder(model_type: str, files: Json, name: str | None = None, **settings: object) -> Json:
    config = settings | ({"tokenizer_class": name} if name else {})
    return {"config.json": {"model_type": model_type}, "tokenizer_config.json": config, **files}


def whole(name: str) -> Json:
    return {"tokenizer.json": f"{name}/tokenizer.json"}


def id_of(name: str, token: str) -> int:
    added = json.loads((FOLDER / name / "tokenizer.json").read_text())["added_tokens"]
    return next(int(entry["id"]) for entry in added if entry["content"] == token)


def folders() -> dict[str, Json]:
    pair = {"vocab.json": "folders/vocab.json", "merges.txt": "folders/merges.txt"}
    bpe, tidy, unigram = ({"tokenizer.model": f"folders/{it}.model"} for it in ["bpe", "tidy", "unigram"])
    fairseq, words = {"sentencepiece.bpe.model": "folders/unigram.model"}, {"vocab.txt": "folders/vocab.txt"}
    ends = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>", "pad_token": None}
    ends_in_json = ends | {"unk_token": None}
    size, tool = len(json.loads((FOLDER / pair["vocab.json"]).read_text())), id_of("qwen2", "<tool>")
    special, plain = NO_FLAGS | {"special": True}, NO_FLAGS | {"special": False}
    older = {
        "added_tokens.json": {"<tool>": size + 1, "<turn>": size},
        "special_tokens_map.json": {
            "eos_token": NO_FLAGS | {"content": "<mask>", "lstrip": True},
            "additional_special_tokens": ["<pad>", "<new>"],
        },
    }
    versions = {"tokenizer.4.0.0.json": "qwen2/tokenizer.json", "tokenizer.9.0.json": "llama/tokenizer.json"}
    ranks = {str(size - 5 + at): special | {"content": it} for at, it in enumerate(["<s>", "</s>", "<turn>"])}
    gemma = ends | {"pad_token": "<unk>", "mask_token": "<turn>"}
    return {
        "pair gpt2": folder("gpt2", pair, **ends),
        "pair gpt2, ends added": folder("gpt2", pair, add_bos_token=True, add_eos_token=True, **ends),
        "pair gpt2, prefix space": folder("llama", pair, "GPT2TokenizerFast", add_prefix_space=True, **ends),
        "pair qwen2": folder("qwen3", pair | older, **ends),
        "pair qwen2, class overruled": folder("qwen2", pair, "GPT2Tokenizer", **ends),
        "pair roberta": folder("roberta", pair),
        "pair, older files": folder("gpt2", pair | older, **ends),
        "pair, older files overruled": folder(
            "gpt2", pair | older, added_tokens_decoder={str(size): plain | {"content": "<new>"}}, **ends
        ),
        "pair, extra tokens": folder("gpt2", pair, additional_special_tokens=["<turn>", "<mask>"], **ends),
        "pair, own parts": folder(
            "gpt2", pair, tool_token="<tool>", extra_special_tokens={"turn": "<turn>"}, **ends
        ),
        "bpe llama": folder("llama", bpe, "LlamaTokenizer", add_bos_token=True),
        "bpe llama, legacy": folder("llama", bpe, "LlamaTokenizer", legacy=True, add_eos_token=True),
        "bpe llama, no prefix space": folder("llama", bpe, "LlamaTokenizer", add_prefix_space=False),
        "bpe llama, added": folder("llama", bpe | {"added_tokens.json": {"<new>": 520}}, "LlamaTokenizer"),
        "bpe gemma": folder("gemma3_text", bpe, add_bos_token=True, **gemma),
        "bpe mistral": folder("mistral", bpe, "LlamaTokenizer", add_bos_token=True),
        "bpe mistral, not legacy": folder("mistral", bpe, "LlamaTokenizer", legacy=False),
        "bpe phi3, renamed": folder(
            "phi3",
            bpe,
            added_tokens_decoder={"4": special | {"content": "<new>"}, "520": plain | {"content": "<tool>"}},
        ),
        "bpe, normalized": folder("llama", tidy),
        "unigram": folder("llama", unigram, add_eos_token=True),
        "unigram xlm-roberta": folder("xlm-roberta", fairseq),
        "unigram xlm-roberta, as bert": folder(
            "bert", fairseq, "XLMRobertaTokenizer", add_prefix_space=False
        ),
        "tiktoken": folder(
            "llama",
            {"tokenizer.model": "folders/tiktoken.model"},
            added_tokens_decoder=ranks,
            add_bos_token=True,
            bos_token="<s>",
        ),
        "tiktoken, extra tokens": folder(
            "llama",
            {"tiktoken.model": "folders/tiktoken.model"},
            extra_special_tokens=["<turn>", "</s>"],
            eos_token="</s>",
        ),
        "tekken": folder("mistral", {"tekken.json": "folders/tekken.json"}, add_bos_token=True, **ends),
        "words": folder("bert", words | {"added_tokens.json": {"<new>": 300}}),
        "words, cased": folder("roberta", words, "DistilBertTokenizer", do_lower_case=False),
        "json llama": folder("llama", whole("llama"), "LlamaTokenizerFast", add_bos_token=False),
        "json llama, legacy": folder("llama", whole("llama"), "LlamaTokenizer", legacy=True),
        "json llama, no prefix space": folder(
            "llama", whole("llama"), "LlamaTokenizer", add_prefix_space=False
        ),
        "json llama, byte-level": folder("llama", whole("llama-bpe"), "LlamaTokenizer"),
        "json mistral": folder("mistral", whole("llama"), "LlamaTokenizer", legacy=False, add_eos_token=True),
        "json gemma": folder("gemma3_text", whole("gemma3"), **gemma),
        "json gpt2, prefix space": folder("gpt2", whole("gpt-2"), add_prefix_space=True, **ends_in_json),
        "json qwen2": folder("qwen2", whole("gpt-2"), "LlamaTokenizer", **ends_in_json),
        "json qwen3_moe": folder("qwen3_moe", whole("gpt-2"), **ends_in_json),
        "json qwen3_5": folder("qwen3_5", whole("qwen35"), "Qwen2Tokenizer", **ends_in_json),
        "json qwen3_5, saved as qwen2": folder(
            "qwen3_5_moe", whole("qwen2"), "Qwen2Tokenizer", **ends_in_json
        ),
        **{
            f"json {model_type}": folder(model_type, whole("gpt-2"), **ends_in_json)
            for model_type in ["qwen4", "qwen4_text", "qwen4_moe", "qwen4_moe_text", "qwen4_exp_text"]
        },
        "json qwen4, class named": folder("qwen4", whole("gpt-2"), "GPT2Tokenizer", **ends_in_json),
        "json qwen4_exp": folder("qwen4_exp", whole("gpt-2"), "GPT2Tokenizer", **ends_in_json),
        **{
            f"json {model_type}": folder(model_type, whole("llama"))
            for model_type in ["gemma4", "gemma4_unified", "gpt_oss", "lfm2", "muse_glimmer", "inkling2_loop"]
        },
        "json gemma4, class named": folder("gemma4_text", whole("llama"), "GemmaTokenizer", **gemma),
        "json mixtral": folder("mixtral", whole("llama"), "LlamaTokenizer", legacy=False),
        "json granitemoe": folder("granitemoe", whole("smollm"), "GPT2Tokenizer", **ends_in_json),
        "json roberta": folder("roberta", whole("gpt-2"), unk_token=None, pad_token=None, mask_token=None),
        "json bert": folder("bert", whole("bert-cased") | {"added_tokens.json": {"<new>": 300}}),
        "json bert, as it is": folder(
            "bert", whole("bert-cased"), "PreTrainedTokenizerFast", do_lower_case=True
        ),
        "json, flags from the config": folder(
            "llama",
            whole("qwen2"),
            added_tokens_decoder={str(tool): plain | {"content": "<tool>", "lstrip": True}},
        ),
        "json, part not added": folder("llama", whole("qwen2"), eos_token="or", sep_token="<new>"),
        "json, by version": folder("llama", whole("llama") | versions, fast_tokenizer_files=[*versions]),
    }


def record(name: str, files: Json) -> Json:
    with tempfile.TemporaryDirectory() as path:
        for file, contents in files.items():
            if not isinstance(contents, str):
                Path(path, file).write_text(json.dumps(contents))
            elif contents.endswith("/tokenizer.json"):
                # Its padding would name a token that it does not have.
                Path(path, file).write_text(
                    json.dumps(json.loads((FOLDER / contents).read_text()) | {"padding": None})
                )
            else:
                shutil.copy(FOLDER / contents, Path(path, file))
        oracle = AutoTokenizer.from_pretrained(path)
    ids = [oracle.encode(text) for text in TEXTS]
    pair = oracle(*PAIR, return_token_type_ids=True)
    return {
        "name": name,
        "files": files,
        "ids": dict(zip(TEXTS, ids, strict=True)),
        "pair": [pair["input_ids"], pair["token_type_ids"]],
        "special": sorted(id for id, token in oracle.added_tokens_decoder.items() if token.special),
        "parts": oracle.special_tokens_map,
    }


if __name__ == "__main__":
    os.environ["TIKTOKEN_CACHE_DIR"] = ""
    write_vocabularies()
    rows = [record(name, files) for name, files in folders().items()]
    lines = [json.dumps(row, ensure_ascii=False, separators=(",", ":")) + "\n" for row in rows]
    (FOLDER / "folders/expected.jsonl").write_text("".join(lines))

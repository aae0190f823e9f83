"""Writes a tiny tokenizer of each kind, as transformers and as llama.cpp keep it, with the ids of both.

    pip install transformers sentencepiece protobuf gguf
    python make_tokenizers.py PATH/TO/llama-tokenize

Each vocabulary is learnt from the test's own texts. The byte-level one is learnt without cutting them into
words, so a pre-tokenizer that cuts in another place gives other ids.
"""

import io
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import gguf
import sentencepiece
from sentencepiece import sentencepiece_model_pb2
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, processors, trainers
from tokenizers import pre_tokenizers as cutters
from transformers import BertTokenizer, PreTrainedTokenizerFast

FOLDER = Path(__file__).parent
Kind = gguf.TokenType

TEXTS = [
    "",
    " ",
    "Hello world",
    " Hello,  world!   It's me; WE'LL see, they've gone.",
    "tabs\tand\t\tlines\n\n\n  indented\r\nend  \n ",
    "1 22 333 4444 55555 1234567 3.14159 x=42, ٣٤٥ ½",
    "camelCaseName HTTPServer snake_case path/to/file.rs //\n/ #tag $5+^`|~",
    "🦀 😶‍🌫️🚀 ok✅",
    "Привет, мир! Ελληνικά",
    "你好，世界。こんにちは 안녕",
    "नमस्ते مرحبا กานดา",
    "naïve café “quoted” — Ünïcode\u00a0ﬁn",
    "cafe\u0301",
    "<s>one</s> two <turn> three<tool>four",
]
# Neither is in the vocabularies, so they need single bytes or the unknown token.
UNSEEN = ["zqx ꙮ𓀀 end", "a\x01b " + "a" * 101]
PAIR = ("Hello, world! It's me", "tabs and lines, naïve café end")
LIMITS = [100, 17, 16, 9]

CONTRACTIONS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
LEAD, SPACES = r"[^\r\n\p{L}\p{N}]?", r"|\s*[\r\n]+|\s+(?!\S)|\s+"
UPPER, LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"


def plain_pattern(digits: str, marks: str = "") -> str:
    letter = rf"[\p{{L}}{marks}]" if marks else r"\p{L}"
    return rf"{CONTRACTIONS}|{LEAD}{letter}+|{digits}| ?[^\s\p{{L}}{marks}\p{{N}}]+[\r\n]*{SPACES}"


def cased_pattern(ending: str, digits: str) -> str:
    words = f"{LEAD}{UPPER}*{LOWER}+{ending}|{LEAD}{UPPER}+{LOWER}*{ending}|"
    return words + digits + r"| ?[^\s\p{L}\p{N}]+[\r\n/]*" + SPACES


PATTERNS = {
    "gpt-2": None,
    "smollm": None,
    "llama-bpe": plain_pattern(r"\p{N}{1,3}"),
    "dbrx": plain_pattern(r"\p{N}{1,3}"),
    "qwen2": plain_pattern(r"\p{N}"),
    "qwen35": plain_pattern(r"\p{N}", r"\p{M}"),
    "tekken": cased_pattern("", r"\p{N}"),
    "gpt-4o": cased_pattern(CONTRACTIONS + "?", r"\p{N}{1,3}"),
}


def save(name: str, architecture: str, tokenizer: Tokenizer, keys: dict[str, Any]) -> None:
    folder = FOLDER / name
    folder.mkdir(parents=True, exist_ok=True)
    oracle = PreTrainedTokenizerFast(tokenizer_object=tokenizer)
    # Published files often have these, and transformers sets them aside.
    tokenizer.enable_padding(length=12)
    tokenizer.enable_truncation(12)
    tokenizer.save(str(folder / "tokenizer.json"), pretty=False)
    writer = gguf.GGUFWriter(folder / "vocabulary.gguf", architecture)
    for key, value in keys.items():
        getattr(writer, f"add_{key}")(value)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()

    def llama_cpp(text: str) -> list[int]:
        command = [sys.argv[1], "-m", str(folder / "vocabulary.gguf"), "--stdin", "--ids", "--no-escape"]
        done = subprocess.run(command, input=text.encode(), capture_output=True, check=True)
        return list(json.loads(done.stdout))

    rows: list[dict[str, Any]] = []
    for text in TEXTS + UNSEEN:
        encoded = oracle(text, return_offsets_mapping=True)
        ids, theirs = encoded["input_ids"], llama_cpp(text)
        rows.append({"text": text, "ids": ids, "decoded": oracle.decode(ids, skip_special_tokens=True)})
        if theirs != ids:
            rows[-1]["llama_cpp"] = theirs
            print(f"{name}: llama.cpp differs on {text!r}")
        if architecture == "bert":
            spans = encoded["offset_mapping"]
            rows[-1]["offsets"] = [[len(text[:end].encode()) for end in span] for span in spans]
    for limit in LIMITS if architecture == "bert" else []:
        for text, pair in [PAIR, PAIR[::-1], (PAIR[1], None)]:
            encoded = oracle(text, pair, truncation=True, max_length=limit, return_token_type_ids=True)
            dropped = len(oracle(text, pair)["input_ids"]) - len(encoded["input_ids"])
            rows.append({"text": text, "pair": pair, "limit": limit, "dropped": dropped})
            rows[-1] |= {"ids": encoded["input_ids"], "type_ids": encoded["token_type_ids"]}
    lines = [json.dumps(row, ensure_ascii=False, separators=(",", ":")) + "\n" for row in rows]
    (folder / "expected.jsonl").write_text("".join(lines))


def start_with_bos(tokenizer: Tokenizer) -> None:
    bos = [("<s>", tokenizer.token_to_id("<s>"))]
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", "<s> $A <s> $B", bos)


def byte_level() -> None:
    learner = Tokenizer(models.BPE())
    learner.pre_tokenizer = cutters.ByteLevel(add_prefix_space=False, use_regex=False)
    alphabet = cutters.ByteLevel.alphabet()
    learner.train_from_iterator(
        TEXTS[:-1], trainers.BpeTrainer(vocab_size=600, initial_alphabet=alphabet, max_token_length=7)
    )
    learnt = json.loads(learner.to_str())["model"]
    # No merge leads to this word, so only a tokenizer that takes words whole finds it.
    vocabulary = learnt["vocab"] | {"zqx": len(learnt["vocab"])}
    merges = [tuple(merge) for merge in learnt["merges"]]
    for name, pattern in PATTERNS.items():
        like_llama = name in ("llama-bpe", "tekken")
        tokenizer = Tokenizer(models.BPE(vocabulary, merges, ignore_merges=like_llama))
        steps = [cutters.Digits(individual_digits=True)] if name == "smollm" else []
        steps += [cutters.Split(Regex(pattern), "isolated")] if pattern else []
        tokenizer.pre_tokenizer = cutters.Sequence([*steps, cutters.ByteLevel(False, use_regex=not pattern)])
        tokenizer.normalizer = normalizers.NFC() if name.startswith("qwen") else None
        tokenizer.decoder = decoders.ByteLevel()
        tokenizer.add_special_tokens(["<s>", "</s>", "<turn>"])
        tokenizer.add_tokens([AddedToken("<tool>", normalized=False)])
        if like_llama:
            start_with_bos(tokenizer)
        keys = {
            "tokenizer_model": "gpt2",
            "tokenizer_pre": name,
            "token_list": [tokenizer.id_to_token(id) for id in range(tokenizer.get_vocab_size())],
            "token_types": [Kind.NORMAL] * len(vocabulary) + [Kind.CONTROL] * 3 + [Kind.USER_DEFINED],
            "token_merges": [" ".join(merge) for merge in merges],
            "bos_token_id": len(vocabulary),
            "eos_token_id": len(vocabulary) + 1,
        }
        save(name, "llama", tokenizer, keys)


def learn_pieces(**settings: Any) -> tuple[Any, dict[str, Any]]:
    """A SentencePiece model, and the GGUF keys of its vocabulary."""
    file, model = io.BytesIO(), sentencepiece_model_pb2.ModelProto()
    settings |= {"character_coverage": 1.0, "hard_vocab_limit": False, "minloglevel": 2}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(TEXTS[:-1]), model_writer=file, **settings
    )
    model.ParseFromString(file.getvalue())
    return model, {
        "token_list": [piece.piece for piece in model.pieces],
        "token_scores": [piece.score for piece in model.pieces],
        "token_types": [piece.type for piece in model.pieces],
    }


def sentence_piece(name: str) -> None:
    dummy_space = name != "gemma3"
    model, keys = learn_pieces(
        model_type="bpe",
        vocab_size=560,
        byte_fallback=True,
        split_digits=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        allow_whitespace_only_pieces=True,
        add_dummy_prefix=dummy_space,
        control_symbols=["<turn>"] + ["<|endoftext|>"] * (name == "phi3"),
    )
    ids = {piece.piece: id for id, piece in enumerate(model.pieces)}
    halves = [(piece[:cut], piece[cut:]) for piece in ids for cut in range(1, len(piece))]
    merges = [(left, right) for left, right in halves if left in ids and right in ids]
    tokenizer = Tokenizer(models.BPE(ids, merges, unk_token="<unk>", fuse_unk=True, byte_fallback=True))
    tokenizer.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁")] * dummy_space + [normalizers.Replace(" ", "▁")]
    )
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
        + [decoders.Strip(" ", 1, 0)] * dummy_space
    )
    ends = [AddedToken(text, rstrip=name == "phi3", normalized=False) for text in ["</s>", "<turn>"]]
    tokenizer.add_special_tokens(["<unk>", "<s>", *ends])
    start_with_bos(tokenizer)
    # llama.cpp knows Phi-3 by its name.
    save(
        name,
        name,
        tokenizer,
        keys | {"tokenizer_model": "llama", "name": name, "add_space_prefix": dummy_space},
    )


def word_piece(name: str) -> None:
    special = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
    learner = BertTokenizer(do_lower_case=name == "bert").backend_tokenizer
    learner.train_from_iterator(
        [*TEXTS[:-1], "A a"], trainers.WordPieceTrainer(vocab_size=300, special_tokens=special)
    )
    vocabulary = learner.get_vocab()
    tokenizer = BertTokenizer(vocabulary, do_lower_case=name == "bert").backend_tokenizer
    words = sorted(vocabulary, key=vocabulary.__getitem__)[len(special) :]
    keys = {
        "tokenizer_model": "bert",
        "token_list": special + [word[2:] if word.startswith("##") else "▁" + word for word in words],
        "token_types": [Kind.CONTROL] * len(special) + [Kind.NORMAL] * len(words),
    }
    save(
        name,
        "bert",
        tokenizer,
        keys | {"pad_token_id": 0, "unk_token_id": 1, "bos_token_id": 2, "sep_token_id": 3},
    )


def unigram() -> None:
    with tempfile.NamedTemporaryFile("w") as rules:
        rules.write("FB01\t66 69\nFF0C\t2C\nA0\t20\n9\t20\nA\t20\nD\t20\n")
        rules.flush()
        model, keys = learn_pieces(vocab_size=200, normalization_rule_tsv=rules.name)
    table = model.normalizer_spec.precompiled_charsmap
    tokenizer = Tokenizer(models.Unigram([(piece.piece, piece.score) for piece in model.pieces], 0))
    tokenizer.normalizer = normalizers.Precompiled(table)
    tokenizer.pre_tokenizer = cutters.Sequence([cutters.WhitespaceSplit(), cutters.Metaspace()])
    tokenizer.decoder = decoders.Metaspace()
    tokenizer.add_special_tokens(["<unk>", "<s>", "</s>"])
    ends = [("<s>", 1), ("</s>", 2)]
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A </s>", "<s> $A </s> </s> $B </s>", ends)
    keys |= {"tokenizer_model": "t5", "precompiled_charsmap": table, "remove_extra_whitespaces": True}
    keys |= {"unk_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    keys |= {"add_space_prefix": True, "add_bos_token": True, "add_eos_token": True}
    save("xlm-roberta", "bert", tokenizer, keys)


if __name__ == "__main__":
    byte_level()
    for family in ["llama", "gemma3", "phi3"]:
        sentence_piece(family)
    for family in ["bert", "bert-cased"]:
        word_piece(family)
    unigram()

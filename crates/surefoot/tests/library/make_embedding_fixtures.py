"""Writes fixtures/embedding: tiny random models, and what sentence-transformers gives for them.

Needs torch, sentence-transformers, gguf and pyarrow.
"""

import json
import shutil
import tempfile
from pathlib import Path
from typing import Any

import gguf
import pyarrow.parquet
import torch
import transformers
from safetensors.numpy import load_file
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from tokenizers import Tokenizer, processors

HERE = Path(__file__).resolve().parent
OUT = HERE / "fixtures" / "embedding"
TOKENIZERS = HERE.parents[2] / "text" / "testdata" / "tokenizers"

WIDTH = 32
QUERY = "Where is the cat?"
TEXTS = [
    "The cat sat on the mat.",
    "",
    "THE CAT SAT ON THE MAT.",
    "Привет, мир! 你好 naïve café 🦀",
    " ".join(f"then {n} more came in," for n in range(40)),
    "a",
    'Two lines,\nand a "quote"',
]
SIZES = {"hidden_size": WIDTH, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}


def tokenizer(name: str) -> Any:
    return Tokenizer.from_file(str(TOKENIZERS / name / "tokenizer.json"))


def save(folder: Path, model: Any, words: Any, typed: bool = False, **settings: Any) -> str:
    """Saves a model whose weights are large enough for every part of it to matter."""
    with torch.no_grad():
        for name, weight in model.named_parameters():
            is_gain = weight.ndim == 1 and name.endswith("weight")
            spread = 0.3 if weight.ndim == 1 else 1.0 if "embed" in name else 1.5 / weight.shape[1] ** 0.5
            weight.normal_(float(is_gain), spread)
    model.save_pretrained(folder)
    inputs = ["input_ids", "attention_mask"] + ["token_type_ids"] * typed
    wrapped = transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, model_input_names=inputs, **settings
    )
    wrapped.save_pretrained(folder)
    return str(folder)


def bert(folder: Path, kind: Any, words: Any, **config: Any) -> str:
    config = transformers.BertConfig(
        vocab_size=words.get_vocab_size(), max_position_embeddings=64, **SIZES, **config
    )
    return save(folder, kind(config), words, typed=True, pad_token="[PAD]", model_max_length=48)


def xlm(folder: Path, kind: Any, **config: Any) -> str:
    words = tokenizer("xlm-roberta")
    words.add_special_tokens(["<pad>"])
    pad = words.token_to_id("<pad>")
    config = transformers.XLMRobertaConfig(
        vocab_size=words.get_vocab_size(),
        max_position_embeddings=pad + 65,
        pad_token_id=pad,
        type_vocab_size=1,
        layer_norm_eps=1e-2,
        **SIZES,
        **config,
    )
    return save(folder, kind(config), words, pad_token="<pad>", eos_token="</s>", model_max_length=64)


def write_json(path: Path, value: Any) -> None:
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(value, ensure_ascii=False) + "\n")


def edit_json(path: Path, **changes: Any) -> None:
    write_json(path, json.loads(path.read_text()) | changes)


def bert_mean(out: Path, _: Path) -> None:
    """The files of sentence-transformers 2, with three length limits and padding in tokenizer.json."""
    bert(out, transformers.BertModel, tokenizer("bert"))
    words = Tokenizer.from_file(str(out / "tokenizer.json"))
    words.enable_padding(length=16)
    words.enable_truncation(16)
    words.save(str(out / "tokenizer.json"), pretty=False)
    steps = [("", "Transformer"), ("1_Pooling", "Pooling"), ("2_Normalize", "Normalize")]
    listed = [
        {"idx": at, "name": str(at), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for at, (path, kind) in enumerate(steps)
    ]
    write_json(out / "modules.json", listed)
    write_json(out / "sentence_bert_config.json", {"max_seq_length": 40, "do_lower_case": False})
    pooling = {
        "word_embedding_dimension": WIDTH,
        "pooling_mode_cls_token": False,
        "pooling_mode_mean_tokens": True,
    }
    write_json(out / "1_Pooling" / "config.json", pooling)


def bert_dense(out: Path, scratch: Path) -> None:
    """CLS pooling, two Dense modules, a cased tokenizer that is told to lower-case, and a cut vector."""
    body = modules.Transformer(
        bert(scratch, transformers.BertModel, tokenizer("bert-cased"), hidden_act="gelu_new")
    )
    dense = [modules.Dense(WIDTH, 24), modules.Dense(24, 20, bias=False, activation_function=None)]
    SentenceTransformer(modules=[body, modules.Pooling(WIDTH, "cls"), *dense]).save(str(out))
    edit_json(out / "sentence_bert_config.json", do_lower_case=True)
    edit_json(out / "config_sentence_transformers.json", truncate_dim=17)


def roberta_max(out: Path, scratch: Path) -> None:
    words = tokenizer("gpt-2")
    words.add_special_tokens(["<s>", "</s>"])
    ends = [(name, words.token_to_id(name)) for name in ("</s>", "<s>")]
    words.post_processor = processors.RobertaProcessing(*ends, add_prefix_space=False)
    config = transformers.RobertaConfig(
        vocab_size=words.get_vocab_size(),
        max_position_embeddings=67,
        pad_token_id=2,
        type_vocab_size=1,
        **SIZES,
    )
    model = transformers.RobertaForMaskedLM(config)
    body = modules.Transformer(save(scratch, model, words, pad_token="</s>", model_max_length=64))
    SentenceTransformer(modules=[body, modules.Pooling(WIDTH, "max")]).save(str(out))
    # As a masked language model saves them: under "roberta.", and beside its head.
    shutil.copy(scratch / "model.safetensors", out)


def xlm_prompts(out: Path, scratch: Path) -> None:
    steps = [
        modules.Transformer(xlm(scratch, transformers.XLMRobertaModel)),
        modules.Pooling(WIDTH, include_prompt=False),
    ]
    prompts = {"query": "query: ", "document": "the passage: "}
    SentenceTransformer(modules=steps, prompts=prompts, default_prompt_name="document").save(str(out))


def qwen3_last(out: Path, scratch: Path) -> None:
    """As Qwen3-Embedding: the tokenizer appends EOS, and there is no output matrix, tied or not."""
    words, eos = tokenizer("qwen2"), "<|endoftext|>"
    words.add_special_tokens([eos])
    words.post_processor = processors.TemplateProcessing(f"$A {eos}", None, [(eos, words.token_to_id(eos))])
    config = transformers.Qwen3Config(
        vocab_size=words.get_vocab_size(),
        max_position_embeddings=200,
        num_key_value_heads=1,
        head_dim=16,
        **SIZES,
    )
    saved = save(
        scratch, transformers.Qwen3Model(config), words, pad_token=eos, eos_token=eos, padding_side="left"
    )
    steps = [modules.Transformer(saved), modules.Pooling(WIDTH, "lasttoken"), modules.Normalize()]
    SentenceTransformer(modules=steps, prompts={"query": "Instruct: find it\nQuery:"}).save(str(out))


def bert_rerank(out: Path, _: Path) -> None:
    """A plain classifier, whose scores therefore pass through a sigmoid."""
    bert(out, transformers.BertForSequenceClassification, tokenizer("bert"), num_labels=1)


def xlm_rerank(out: Path, scratch: Path) -> None:
    saved = xlm(scratch, transformers.XLMRobertaForSequenceClassification, num_labels=1)
    CrossEncoder(saved, activation_fn=torch.nn.Identity()).save(str(out))


def write_gguf(folder: Path, words: str, pooling: Any) -> None:
    """The same encoder, with the names and the keys that llama.cpp's converter gives it."""
    config = json.loads((folder / "config.json").read_text())
    offset = 0 if config["model_type"] == "bert" else config["pad_token_id"] + 1
    writer = gguf.GGUFWriter(OUT / f"{folder.name}.gguf", "bert")
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"] - offset)
    writer.add_embedding_length(WIDTH)
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_layer_norm_eps(config["layer_norm_eps"])
    writer.add_causal_attention(False)
    if pooling is not None:
        writer.add_pooling_type(pooling)
    for key, field in gguf.GGUFReader(TOKENIZERS / words / "vocabulary.gguf").fields.items():
        if key.startswith("tokenizer."):
            writer.add_key_value(key, field.contents(), *field.types)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.BERT, config["num_hidden_layers"])
    for name, tensor in load_file(folder / "model.safetensors").items():
        if not name.startswith("pooler."):
            renamed = names.get_name(name.removeprefix("roberta."), (".weight", ".bias"))
            writer.add_tensor(renamed, tensor[offset:] if "position" in name else tensor)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()


def write_parquet() -> None:
    rows = [
        {"id": at, "Text": text or None, "tags": list(range(at)), "source": {"page": at, "name": "a"}}
        for at, text in enumerate(TEXTS)
    ]
    table = pyarrow.Table.from_pylist(rows)
    pyarrow.parquet.write_table(table, OUT / "texts.parquet", row_group_size=3, compression="zstd")


def rounded(values: Any) -> Any:
    return values.astype(float).round(6).tolist()


def expected(folder: Path) -> dict[str, Any]:
    if folder.name.endswith("rerank"):
        model, pairs = CrossEncoder(str(folder)), [(QUERY, text) for text in TEXTS]
        logits = model.predict(pairs, activation_fn=torch.nn.Identity())
        return {"logits": rounded(logits), "scores": rounded(CrossEncoder(str(folder)).predict(pairs))}
    model = SentenceTransformer(str(folder))
    found = {"max_tokens": model.max_seq_length, "vectors": rounded(model.encode(TEXTS))}
    found["lengths"] = [len(model.tokenizer(text)["input_ids"]) for text in TEXTS]
    if model.prompts["query"]:
        found["queries"] = rounded(model.encode(TEXTS, prompt_name="query"))
    return found


def main() -> None:
    shutil.rmtree(OUT, ignore_errors=True)
    results: dict[str, Any] = {"query": QUERY, "texts": TEXTS}
    for make in (bert_mean, bert_dense, roberta_max, xlm_prompts, qwen3_last, bert_rerank, xlm_rerank):
        torch.manual_seed(0)
        folder = OUT / make.__name__
        with tempfile.TemporaryDirectory() as scratch:
            make(folder, Path(scratch))
        (folder / "README.md").unlink(missing_ok=True)
        edit_json(folder / "tokenizer.json")
        results[folder.name] = expected(folder)
    write_gguf(OUT / "bert_mean", "bert", gguf.PoolingType.MEAN)
    write_gguf(OUT / "xlm_rerank", "xlm-roberta", None)
    write_parquet()
    write_json(OUT / "expected.json", results)


if __name__ == "__main__":
    main()

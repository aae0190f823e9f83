#!/usr/bin/env python3
"""Make the tiny random vision models in fixtures/vision, with what transformers gives for them in float32.

Prompts and pixels come from transformers' own processors, and the GGUF files from llama.cpp's converter.

    pip install torch torchvision transformers pillow num2words
    python crates/surefoot/tests/library/make_vision_fixtures.py LLAMA_CPP_SOURCE [MODEL...]
"""

import importlib
import json
import math
import runpy
import shutil
import sys
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import tokenizers
import torch
import transformers as tf
from PIL import Image

sys.path.insert(0, str(Path(__file__).parents[3] / "engine/tests/models"))
from make_fixtures import build, randomize  # noqa: E402

Config = dict[str, Any]

FIXTURES = Path(__file__).parent / "fixtures/vision"
PICTURES = {"wide.png": (97, 61), "tall.png": (30, 83)}
VOCABULARY, REPLY_TOKENS = 288, 12
# The two likeliest tokens of a reply are at least this far apart, so that no device's rounding changes it.
LEAST_LEAD = 0.15
# Sizes whose numbers of tokens are recorded, for the processors of the published models.
SIZES = [(1, 1), (31, 17), (48, 80), (300, 2), (512, 512), (513, 511), (640, 480), (1024, 1024), (1080, 2400)]
SIZES += [(1920, 1080), (3, 590), (4032, 3024), (5000, 4001), (1170, 9000)]

TEMPLATE = (
    "{% for message in messages %}<start>{{ message.role }}\n"
    "{% if message.content is string %}{{ message.content }}{% else %}{% for part in message.content %}"
    "{% if part.type == 'image' %}MARK{% else %}{{ part.text }}{% endif %}{% endfor %}{% endif %}<end>\n"
    "{% endfor %}{% if add_generation_prompt %}<start>assistant\n{% endif %}"
)
# The converter drops the rows of Gemma's embedding that have no token.
UNUSED = [f"<unused{at}>" for at in range(25)]
CHANNELS: Config = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.3, 0.25, 0.35]}
TEXT: Config = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "head_dim": 32}
TEXT |= {"num_attention_heads": 2, "num_key_value_heads": 1, "max_position_embeddings": 4096}
TEXT |= {"bos_token_id": None, "eos_token_id": 1, "pad_token_id": 2, "tie_word_embeddings": False}
TOWER: Config = {"hidden_size": 48, "intermediate_size": 40, "patch_size": 4}
SIGLIP = TOWER | {"num_hidden_layers": 2, "num_attention_heads": 2}


def layers(kinds: str) -> Config:
    """Each kind comes before another layer too, since what the last makes of an image's rows is not read."""
    names = {"s": "sliding_attention", "f": "full_attention", "l": "linear_attention"}
    window = {"sliding_window": 24} if "s" in kinds else {}
    return {"layer_types": [names[kind] for kind in kinds], "num_hidden_layers": len(kinds)} | window


def make_tokenizer(marks: list[str], **named: str) -> Any:
    """A token for each byte, and one for two line breaks, which an image's expansion can complete."""
    special = ["<start>", "<end>", "<pad>"]
    names = [*special, *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), "ĊĊ"]
    inner = tokenizers.Tokenizer(tokenizers.models.BPE({it: at for at, it in enumerate(names)}, [("Ċ", "Ċ")]))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    inner.decoder = tokenizers.decoders.ByteLevel()
    inner.add_special_tokens([*special, *marks, *named.values()])
    return tf.PreTrainedTokenizerFast(
        tokenizer_object=inner, eos_token="<end>", pad_token="<pad>", extra_special_tokens=named
    )


def smolvlm() -> tuple[Config, Any]:
    places = [f"<row_{row}_col_{column}>" for row in (1, 2, 3) for column in (1, 2, 3)]
    tokenizer = make_tokenizer(["<image>", "<fake_token_around_image>", "<global-img>", *places])
    pixels = tf.Idefics3ImageProcessor(
        size={"longest_edge": 72}, max_image_size={"longest_edge": 24}, **CHANNELS
    )
    processor = tf.Idefics3Processor(pixels, tokenizer, 9, TEMPLATE.replace("MARK", "<image>"))
    config = {"model_type": "idefics3", "scale_factor": 2, "image_token_id": processor.image_token_id}
    text = TEXT | {"model_type": "llama"}
    return config | {"text_config": text, "vision_config": SIGLIP | {"image_size": 24}}, processor


def gemma3() -> tuple[Config, Any]:
    named = {
        "boi_token": "<start_of_image>",
        "eoi_token": "<end_of_image>",
        "image_token": "<image_soft_token>",
    }
    tokenizer = make_tokenizer(UNUSED, **named)
    pixels = tf.Gemma3ImageProcessor(size={"height": 48, "width": 48}, image_seq_length=36, **CHANNELS)
    processor = tf.Gemma3Processor(pixels, tokenizer, TEMPLATE.replace("MARK", named["boi_token"]), 36)
    config = {
        "model_type": "gemma3",
        "mm_tokens_per_image": 36,
        "image_token_index": tokenizer.image_token_id,
    }
    text = TEXT | layers("sssssfs") | {"query_pre_attn_scalar": 32, "tie_word_embeddings": True}
    tower = SIGLIP | {"image_size": 48, "vision_use_head": False}
    return config | {"text_config": text, "vision_config": tower}, processor


def gemma4(text: Config, tower: Config) -> tuple[Config, Any]:
    named = {"boi_token": "<|image>", "eoi_token": "<image|>", "image_token": "<|image|>"}
    named |= {"boa_token": "<|audio>", "eoa_token": "<audio|>", "audio_token": "<|audio|>"}
    tokenizer = make_tokenizer(["<|video|>", *UNUSED[4:]], **named)
    pixels = tf.Gemma4ImageProcessor(patch_size=4)
    others = {
        "feature_extractor": tf.Gemma4AudioFeatureExtractor(),
        "video_processor": tf.Gemma4VideoProcessor(),
    }
    template = TEMPLATE.replace("MARK", named["image_token"])
    processor = tf.Gemma4Processor(
        image_processor=pixels, tokenizer=tokenizer, chat_template=template, **others
    )
    text = TEXT | layers("sfsf") | {"global_head_dim": 64, "tie_word_embeddings": True} | text
    tower = SIGLIP | {"num_key_value_heads": 2, "head_dim": 24, "position_embedding_size": 128} | tower
    config = {"model_type": "gemma4", "image_token_id": tokenizer.image_token_id}
    return config | {"text_config": text, "vision_config": tower}, processor


def qwen3_5() -> tuple[Config, Any]:
    tokenizer = make_tokenizer(["<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"])
    sizes = {"shortest_edge": 1 << 12, "longest_edge": 1 << 16}
    pixels = tf.Qwen2VLImageProcessor(size=sizes, patch_size=4, **CHANNELS)
    template = TEMPLATE.replace("MARK", "<|vision_start|><|image_pad|><|vision_end|>")
    processor = tf.Qwen3VLProcessor(pixels, tokenizer, tf.Qwen3VLVideoProcessor(), template)
    rope = {
        "rope_type": "default",
        "rope_theta": 50.0,
        "partial_rotary_factor": 0.5,
        "mrope_section": [4, 2, 2],
    }
    text = TEXT | layers("lflf") | {"rope_parameters": rope}
    text |= {"linear_num_key_heads": 1, "linear_num_value_heads": 2, "full_attention_interval": 2}
    text |= {"linear_key_head_dim": 32, "linear_value_head_dim": 32}
    tower = TOWER | {"depth": 2, "num_heads": 2, "out_hidden_size": 32, "num_position_embeddings": 25}
    config = {"model_type": "qwen3_5", "image_token_id": processor.image_token_id}
    return config | {"text_config": text, "vision_config": tower | {"hidden_size": 32}}, processor


# The small Gemma 4 models have embeddings for each layer and a tower that clips. Only the others see ahead.
SMALL = {"hidden_size_per_layer_input": 16, "vocab_size_per_layer_input": VOCABULARY, "pad_token_id": 0}
SMALL["num_kv_shared_layers"] = 2
LARGE = {"hidden_size_per_layer_input": 0, "use_bidirectional_attention": "vision"}
MODELS: dict[str, Any] = {
    "smolvlm": smolvlm,
    "gemma3": gemma3,
    "gemma4": lambda: gemma4(LARGE, {"standardize": True}),
    "gemma4_small": lambda: gemma4(SMALL, {"use_clipped_linears": True}),
    "qwen3_5": qwen3_5,
}


def make_pictures() -> None:
    """Waves with some grain, so that both the place of a patch and the filter matter."""
    rng = np.random.default_rng(0)
    for name, (width, height) in PICTURES.items():
        down, across = np.mgrid[:height, :width]
        waves = [np.sin(across * a + down * b + c) for a, b, c in rng.uniform(-0.4, 0.4, (3, 3)) * [1, 1, 8]]
        values = 128 + 80 * np.stack(waves, -1) + rng.uniform(-30, 30, (height, width, 3))
        Image.fromarray(values.astype(np.uint8)).save(FIXTURES / name)


def conversation() -> list[Config]:
    wide, tall = ({"type": "image", "image": Image.open(FIXTURES / name)} for name in PICTURES)
    turns = [("user", [wide], "What is this?"), ("assistant", [], "Waves."), ("user", [tall], "\nAnd?")]
    return [
        {"role": role, "content": [*images, {"type": "text", "text": text}]} for role, images, text in turns
    ]


def draw(model: Any, rng: np.random.Generator) -> None:
    """As for text, but for what only towers have."""
    randomize(model, torch.float16, rng)
    kind = model.config.model_type
    for name, tensor in model.state_dict().items():
        noise, is_tower = rng.standard_normal(tuple(tensor.shape)), "vis" in name
        if name.endswith(("_min", "_max")):
            values = (1.5 + 0.2 * noise) * (1 if name.endswith("max") else -1)
        elif "position_embedding" in name or "pos_embed" in name or name.endswith("std_bias"):
            values = noise * (3 if name.endswith("std_bias") else 0.7)
        elif tensor.dim() > 3:
            values = noise / math.sqrt(tensor[0].numel())
        elif is_tower and tensor.dim() == 1 and not name.endswith("bias") and "q_norm" not in name:
            values = 1 + 0.3 * noise
        elif name.endswith("embed_tokens.weight") and not kind.startswith("gemma"):
            values = noise
        elif (
            name.endswith(("post_attention_layernorm.weight", "post_feedforward_layernorm.weight"))
            and "gemma" in kind
        ):
            # Otherwise a model with a tied output matrix repeats its last token, whatever it sees.
            values = 4 + noise
        else:
            continue
        tensor.copy_(torch.tensor(values).half())


def reply(model: Any, inputs: Any) -> tuple[list[int], torch.Tensor]:
    """The greedy tokens, and the log probabilities that each was the likeliest of."""
    options = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True, "eos_token_id": -1}
    output = model.generate(**inputs, max_new_tokens=REPLY_TOKENS, **options)
    return output.sequences[0, -REPLY_TOKENS:].tolist(), torch.cat(output.logits).log_softmax(-1)


def convert(source: Path, folder: Path, *options: str) -> None:
    """The converter knows published tokenizers alone, so it is told that this one is of GPT-2's kind."""
    conversion = importlib.import_module("conversion")
    [architecture] = json.loads((folder / "config.json").read_bytes())["architectures"]
    conversion.TextModel.get_vocab_base_pre = lambda *_: "gpt-2"
    text = conversion.get_model_class("LlamaForCausalLM" if "Idefics" in architecture else architecture)
    text.set_vocab = conversion.TextModel._set_vocab_gpt2
    sys.argv = ["convert", str(folder), "--outtype", "f16", *options]
    runpy.run_path(str(source / "convert_hf_to_gguf.py"), run_name="__main__")


def write_model(name: str, source: Path) -> None:
    config, processor = MODELS[name]()
    config["text_config"]["vocab_size"] = VOCABULARY
    config["tie_word_embeddings"] = config["text_config"]["tie_word_embeddings"]
    if name == "smolvlm":
        config["text_config"]["architectures"] = ["VLlama3ForCausalLM"]
    model, folder = build(config), FIXTURES / name
    options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
    inputs = processor.apply_chat_template(conversation(), **options)
    for seed in range(1000):
        draw(model, np.random.default_rng([*name.encode(), seed]))
        tokens, logprobs = reply(model, inputs)
        if (
            (-logprobs.topk(2).values.diff()).min() >= LEAST_LEAD
            and len(set(tokens)) > 3
            and set(tokens) < set(range(3, 260))
        ):
            break
    else:
        raise SystemExit(f"every reply of {name} has a near tie")
    print(name, "prompt", inputs["input_ids"].shape[1], "spread", logprobs.std(-1).mean(), tokens)
    shutil.rmtree(folder, ignore_errors=True)
    model.half().save_pretrained(folder)
    processor.save_pretrained(folder)
    if name == "gemma3":
        # The published files have these names, and the converter knows no others.
        saved = safetensors.torch.load_file(folder / "model.safetensors").items()
        published = {
            key.replace("vision_tower.", "vision_tower.vision_model."): it.clone() for key, it in saved
        }
        safetensors.torch.save_file(published, folder / "model.safetensors", {"format": "pt"})
    (folder / "generation_config.json").unlink()
    expected = {"prompt": inputs["input_ids"][0].tolist(), "reply": tokens}
    (folder / "expected.json").write_text(json.dumps(expected) + "\n", encoding="utf-8")
    logprobs.numpy().astype("<f4").tofile(folder / "logprobs.f32")
    (folder / "tokenizer.json").write_text(
        processor.tokenizer.backend_tokenizer.to_str() + "\n", encoding="utf-8"
    )
    (folder / "gguf").mkdir()
    more = ["--no-mtp"] if name == "qwen3_5" else []
    convert(source, folder, "--outfile", str(folder / "gguf/model.gguf"), *more)
    convert(source, folder, "--outfile", str(folder / "gguf/mmproj-F16.gguf"), "--mmproj")


def write_counts() -> None:
    """The tiles, and the columns and rows of each one's tokens, that the published processors give."""
    qwen = tf.Qwen2VLImageProcessor(size={"shortest_edge": 1 << 16, "longest_edge": 1 << 24}, patch_size=16)
    smol = tf.Idefics3ImageProcessor(size={"longest_edge": 2048}, max_image_size={"longest_edge": 512})
    gemma, counts = tf.Gemma4ImageProcessor(), []
    for size in SIZES:
        image = Image.new("RGB", size)
        _, rows, columns = qwen(image)["image_grid_thw"][0].tolist()
        last = gemma(image, return_tensors="pt")["image_position_ids"][0].max(0).values.tolist()
        tiles = smol([[image]], return_row_col_info=True)
        counts.append(
            {"size": size, "area": [columns // 2, rows // 2], "budget": [(it + 1) // 3 for it in last]}
            | {"tiles": [tiles["cols"][0][0], tiles["rows"][0][0]]}
        )
    (FIXTURES / "counts.json").write_text(
        "[\n" + ",\n".join(map(json.dumps, counts)) + "\n]\n", encoding="utf-8"
    )


def main() -> None:
    source, names = Path(sys.argv[1]), sys.argv[2:]
    # The converter needs its own copy of gguf, which is newer than PyPI's.
    for name in [name for name in sys.modules if name.partition(".")[0] == "gguf"]:
        del sys.modules[name]
    sys.path[:0] = [str(source), str(source / "gguf-py")]
    FIXTURES.mkdir(exist_ok=True)
    make_pictures()
    for name in names or MODELS:
        write_model(name, source)
    if not names:
        write_counts()


if __name__ == "__main__":
    main()

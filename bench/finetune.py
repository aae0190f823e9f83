#!/usr/bin/env python3
"""Train one adapter in Surefoot and in PEFT, and compare their losses, speeds and results.

Both start from the same adapter (rank 16, all linear layers), and each step has the same 4 texts of
512 tokens. PEFT then opens Surefoot's adapter, and its logits are compared with Surefoot's own.
Needs torch, transformers, peft and gguf. PEFT computes in float32 on the CPU, and in BF16 on CUDA,
where it also runs when Surefoot is on Vulkan.

    finetune.py HuggingFaceTB/SmolLM2-135M-Instruct --device cpu
    finetune.py HuggingFaceTB/SmolLM2-135M-Instruct --device cuda --shape Llama-1B
"""

import argparse
import json
import resource
import subprocess
import tempfile
import time
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np
import peft
import torch
import transformers
from judge import bound, mean_kl
from shapes import MODELS, Dimensions

ROWS, TOKENS, RANK, RATE = 4, 512, 16, 2e-4
MOST_LOSS_ERROR = 0.01


def save_random(shape: Dimensions, tokenizer: Any, folder: Path) -> None:
    """A Llama with random BF16 weights."""
    config: dict[str, Any] = {"vocab_size": shape.vocabulary, "hidden_size": shape.width}
    config |= {"intermediate_size": shape.inner, "num_hidden_layers": shape.layers}
    config |= {"num_attention_heads": shape.heads[0], "num_key_value_heads": shape.heads[1]}
    config |= {"head_dim": shape.head_width, "tie_word_embeddings": not shape.own_output}
    maker: Any = transformers.AutoModelForCausalLM
    torch.manual_seed(0)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        maker.from_config(transformers.LlamaConfig(**config), dtype=torch.bfloat16).save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def texts(tokenizer: Any) -> tuple[list[str], Any]:
    """Runs of Python's language reference, and their ids with the end token."""
    ids = tokenizer("".join(topics.values()), add_special_tokens=False).input_ids
    found = []
    for first in range(0, len(ids), TOKENS):
        text = tokenizer.decode(ids[first : first + TOKENS - 1 - tokenizer.num_special_tokens_to_add()])
        row = [*tokenizer(text).input_ids, tokenizer.eos_token_id]
        found += [(text, row)] * (len(row) == TOKENS)
    return [text for text, _ in found[:ROWS]], torch.tensor([row for _, row in found[:ROWS]])


def train(model: Any, ids: Any, steps: int) -> tuple[list[float], float]:
    """PEFT's losses, and its tokens a second after the first step."""
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer, losses, ends = torch.optim.AdamW(trained, weight_decay=0), [], []
    for step in range(steps):
        optimizer.param_groups[0]["lr"] = RATE * (steps - step) / steps
        loss = model(ids, labels=ids, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        ends.append(time.perf_counter())
    return losses, ids.numel() * (steps - 1) / (ends[-1] - ends[0])


def compare(args: argparse.Namespace, folder: Path) -> None:
    def surefoot(command: str, flags: dict[str, object]) -> Any:
        words = [args.surefoot, command, args.model, "--json", "--device", args.device]
        words += [f"--{name}={value}" for name, value in flags.items()]
        return json.loads(subprocess.run(words, stdout=subprocess.PIPE, check=True).stdout)

    device = "cpu" if args.device == "cpu" else "cuda"
    loader: Any = transformers.AutoModelForCausalLM
    rows, ids = texts(transformers.AutoTokenizer.from_pretrained(args.model))
    base = loader.from_pretrained(args.model, dtype=torch.float32 if device == "cpu" else torch.bfloat16)
    model: Any = peft.get_peft_model(
        base, peft.LoraConfig(r=RANK, lora_alpha=32, target_modules="all-linear")
    )
    start, data, output, logits = (folder / name for name in ("start", "data", "output", "logits"))
    model.save_pretrained(start)
    data.write_text("".join(json.dumps({"text": row}) + "\n" for row in rows))
    flags = {"data": data, "output": output, "lora": start, "steps": args.steps, "batch": ROWS}
    ours = surefoot("finetune", flags | {"learning-rate": RATE, "warmup": 0})
    losses, rate = train(model.to(device), ids.to(device), args.steps)
    on_host = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    peak = on_host if device == "cpu" else torch.cuda.max_memory_allocated()

    surefoot("logits", {"lora": output, "tokens": ",".join(map(str, ids[0].tolist())), "output": logits})
    opened = peft.PeftModel.from_pretrained(loader.from_pretrained(args.model, dtype=torch.float32), output)
    with torch.no_grad():
        divergence = mean_kl(opened.eval()(ids[:1]).logits[0].numpy(), np.load(logits))

    error = max(abs(a / b - 1) for a, b in zip(ours["losses"], losses, strict=True))
    print(f"Surefoot: {ours['tokens_per_second']:,.0f} tokens/s, {ours['peak_memory'] / 1e9:.2f} GB")
    print(f"PEFT: {rate:,.0f} tokens/s, {peak / 1e9:.2f} GB")
    print(f"Losses from {losses[0]:.4f} to {losses[-1]:.4f}, within {error:.1e}; mean KL {divergence:.1e}")
    if not (error < MOST_LOSS_ERROR and divergence < bound({"bf16"})):
        raise SystemExit(f"The bounds are {MOST_LOSS_ERROR} and {bound({'bf16'})}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", help="a folder or a Hugging Face id")
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda", "vulkan"])
    dense = [name for name, shape in MODELS.items() if not shape.experts and not shape.value_heads]
    parser.add_argument("--shape", choices=dense, help="use random weights, and only the model's tokenizer")
    parser.add_argument("--steps", type=int, default=20, help="2 or more")
    parser.add_argument("--surefoot", default="target/release/surefoot", help="the binary")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if args.shape:
            tokenizer, args.model = transformers.AutoTokenizer.from_pretrained(args.model), f"{folder}/model"
            save_random(MODELS[args.shape], tokenizer, Path(args.model))
        compare(args, Path(folder))


if __name__ == "__main__":
    main()

#!/usr/bin/env python3
"""Time replies of a real model with speculation and without, taking turns. Fails if a reply differs.

    speculation.py HuggingFaceTB/SmolLM2-360M-Instruct
    speculation.py HuggingFaceTB/SmolLM2-1.7B-Instruct --draft HuggingFaceTB/SmolLM2-135M-Instruct

Other flags go to `surefoot run`. Needs only the standard library.
"""

import argparse
import json
import statistics
import subprocess
from typing import Any

FILE = '''def read_scores(path):
    """Reads one name and one score from each line of a file."""
    scores = {}
    with open(path, encoding="utf-8") as file:
        for line in file:
            name, value = line.strip().split(",")
            scores[name] = float(value)
    return scores


def best_names(scores, count):
    """The names with the highest scores, best first."""
    ordered = sorted(scores.items(), key=lambda item: item[1], reverse=True)
    return [name for name, _ in ordered[:count]]


def print_report(path):
    """Prints the mean score and the three best names."""
    scores = read_scores(path)
    mean = sum(scores.values()) / len(scores)
    print(f"Mean score: {mean:.2f}")
    for place, name in enumerate(best_names(scores, 3), start=1):
        print(f"{place}. {name}")
'''
PROMPTS = {
    "edit": f"```python\n{FILE}```\n\nRename read_scores to load_scores. Reply with the whole file.",
    "story": "Write a story about a lighthouse keeper who finds a map.",
    "explanation": "Explain why the seasons change.",
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--draft", help="also time this model's drafts")
    parser.add_argument("--prompts", nargs="+", choices=PROMPTS, default=list(PROMPTS))
    parser.add_argument("--tokens", type=int, default=200)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--surefoot", default="target/release/surefoot", help="the binary")
    args, flags = parser.parse_known_args()
    modes = {"plain": ["--speculate", "off"], "default": []}
    modes |= {"--draft": ["--draft", args.draft]} if args.draft else {}

    def run(prompt: str, mode: list[str]) -> Any:
        words = [args.surefoot, "run", args.model, prompt, "--json", "--temperature=0", "--seed=1"]
        words += [f"--max-tokens={args.tokens}", *mode, *flags]
        return json.loads(subprocess.run(words, capture_output=True, check=True).stdout)

    for name in args.prompts:
        turns = [[run(PROMPTS[name], mode) for mode in modes.values()] for _ in range(args.runs)]
        if len({reply["text"] for turn in turns for reply in turn}) > 1:
            raise SystemExit(f"{name}: the replies differ")
        for at, mode in enumerate(modes):
            rate = statistics.median(turn[at]["timings"]["decode"] for turn in turns)
            gains = sorted(turn[at]["timings"]["decode"] / turn[0]["timings"]["decode"] for turn in turns)
            last = turns[-1][at]["timings"]
            print(
                f"{name:12}{mode:8}{rate:8.1f} tokens/s, {statistics.median(gains):.2f} times"
                f" ({gains[0]:.2f} to {gains[-1]:.2f}), {last['accepted']} of {last['drafted']} accepted"
            )


if __name__ == "__main__":
    main()

"""How near a model of transformers comes to choosing other experts, or other positions for its attention."""

import math
import sys
from contextlib import ExitStack
from typing import Any
from unittest import mock

import torch


def merits(router: Any, inputs: tuple[torch.Tensor, ...], outputs: tuple[torch.Tensor, ...]) -> torch.Tensor:
    """What a router ranks the experts by."""
    kind = type(router).__name__
    if kind.startswith("Gemma4"):
        return outputs[0].log()
    if kind.startswith(("Lfm2", "Inkling")):
        return outputs[0].sigmoid() + (inputs[1] if len(inputs) > 1 else router.e_score_correction_bias)
    return torch.nn.functional.linear(inputs[0], router.weight, getattr(router, "bias", None))


def closest_tie(model: Any, tokens: list[int]) -> float:
    """The least lead that any token's last choice has over the next one. Infinite if nothing is chosen."""
    text, leads = model.config.get_text_config(), [math.inf]
    source = sys.modules[type(model).__module__]
    select = getattr(source, "select_topk_indices", None)

    def record(scores: torch.Tensor, chosen: int) -> None:
        ranked = scores.sort(descending=True).values
        leads.append(float((ranked[..., chosen - 1] - ranked[..., chosen]).nan_to_num(math.inf).min()))

    def route(router: Any, inputs: tuple[torch.Tensor, ...], outputs: tuple[torch.Tensor, ...]) -> None:
        record(
            merits(router, inputs, outputs), getattr(text, "top_k_experts", None) or text.num_experts_per_tok
        )

    def index(scores: torch.Tensor, chosen: int) -> Any:
        record(scores, chosen)
        return select and select(scores, chosen)

    with ExitStack() as hooks, torch.no_grad():
        for module in model.modules():
            if type(module).__name__.endswith("Router"):
                hooks.enter_context(module.register_forward_hook(route))
        if select:
            hooks.enter_context(mock.patch.object(source, "select_topk_indices", index))
        model(torch.tensor([tokens]), use_cache=False)
    return min(leads)

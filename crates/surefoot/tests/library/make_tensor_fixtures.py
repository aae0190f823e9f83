#!/usr/bin/env python3
"""Write fixtures/tensors.safetensors: operands, and what PyTorch makes of them in double precision."""

from pathlib import Path

import torch
from safetensors.torch import save_file
from torch.nn import functional

torch.manual_seed(0)
shapes = {"x": (2, 5, 70), "gain": (70,), "bias": (70,), "long": (2, 4300, 1), "w": (2, 1, 70, 3)}
shapes |= {
    "q": (2, 4, 3, 6),
    "k": (2, 2, 7, 6),
    "v": (2, 2, 7, 5),
    "image": (2, 4, 7, 9),
    "filters": (6, 2, 3, 2),
}
# Values that every type holds exactly.
given = {name: (torch.randn(shape) * 16).round().div(16).double() for name, shape in shapes.items()}
x, gain, bias, long, w, q, k, v, image, filters = given.values()
attend = functional.scaled_dot_product_attention
expected = {
    "arithmetic": (x.transpose(0, 2)[3:9] - x[0, :, :1]) / 4 * x[:, 0, 0],
    "concatenate": torch.cat([x[:, 1:3], x, x[:, :0], x[:, 4:]], 1).reshape(4, 280),
    "sum": long.sum(1),
    "mean": x.transpose(1, 2).mean(1),
    "max": long.amax(1),
    "min": x.amin(0),
    "batched": x @ w,
    "matrix by vector": x @ gain,
    "vector by matrix": gain @ w,
    "transposed": x.transpose(1, 2)[:, :9] @ x[0, :, :4],
    "softmax": x.softmax(2),
    "softmax across": x.softmax(1),
    "layer_norm": functional.layer_norm(x, (70,), gain, bias, 0.25),
    "rms_norm": functional.rms_norm(x, (70,), gain, 0.25),
    "gelu": functional.gelu(x),
    "gelu_tanh": functional.gelu(x, approximate="tanh"),
    "silu": functional.silu(x),
    "attention": attend(q, k, v, enable_gqa=True),
    "causal": attend(q, k, v, torch.ones(3, 7).tril(4).bool(), enable_gqa=True),
    "conv2d": functional.conv2d(image[:, :2], filters),
    "conv2d options": functional.conv2d(image, filters, bias[:6], (2, 1), (1, 2), (1, 3), 2),
    "kernel layer_norm": functional.layer_norm(x, (70,), eps=0.25),
    "kernel rms_norm": functional.rms_norm(x, (70,), eps=0.25),
}
tensors = {name: it.half() for name, it in given.items()} | {
    name: it.float() for name, it in expected.items()
}
save_file(
    {name: it.contiguous() for name, it in tensors.items()},
    Path(__file__).parent / "fixtures/tensors.safetensors",
)

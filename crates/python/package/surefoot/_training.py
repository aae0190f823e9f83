"""Fine-tuning with LoRA."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple, TypedDict

from . import _native
from ._info import Device, DeviceInfo, opened, request_for
from ._model import _checked, _filled
from ._placement import limits

if TYPE_CHECKING:
    from typing_extensions import Unpack


class TrainingSettings(TypedDict, total=False):
    """The keywords of `finetune`: the flags of `surefoot finetune`. None is the default."""

    memory_limit: Mapping[str, int | str] | None
    threads: int | None
    quant: str | None
    context: int | None
    chat_template: str | os.PathLike[str] | None
    lora: str | os.PathLike[str] | None
    validation: str | os.PathLike[str] | None
    rank: int | None
    alpha: float | None
    learning_rate: float | None
    weight_decay: float | None
    clip: float | None
    warmup: int | None
    steps: int | None
    epochs: int | None
    batch: int | None
    seed: int | None
    resume: bool | None
    overwrite: bool | None


class TrainingStep(NamedTuple):
    """How far training has come."""

    done: int
    total: int
    loss: float
    tokens_per_second: float


@dataclass(frozen=True)
class Finetuned:
    """A run that has written its adapter."""

    losses: list[float]
    validation_losses: list[tuple[int, float]]
    """Each after so many steps."""
    rows: int
    skipped_rows: int
    """Those that were too long."""
    tokens_per_second: float | None
    device: Device


def finetune(
    model: str | os.PathLike[str],
    data: str | os.PathLike[str],
    output: str | os.PathLike[str],
    device: str | int | Device | DeviceInfo | None = None,
    *,
    on_step: Callable[[TrainingStep], object] | None = None,
    **settings: Unpack[TrainingSettings],
) -> Finetuned:
    """Teaches a model from a JSON, CSV or Parquet file, and writes a PEFT adapter in the folder `output`.

    Ctrl-C, or an exception from `on_step`, saves a checkpoint for `resume=True`.
    """
    given = _checked(_filled(settings, TrainingSettings)) | {
        "device": request_for(device),
        "memory_limit": limits(settings.get("memory_limit")),
        "on_step": on_step and (lambda *step: on_step(TrainingStep(*step))),
    }
    model, data, output = os.fspath(model), os.fspath(data), os.fspath(output)
    losses, validation, rows, skipped, speed, native = _native.finetune(model, data, output, given)
    return Finetuned(losses, validation, rows, skipped, speed, opened(native))

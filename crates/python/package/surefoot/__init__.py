"""Knows every device in the machine, runs transformer models on the best, and never falls back silently.

Warnings go to the logger `surefoot`. Importing this starts no driver and imports neither NumPy nor PyTorch.
"""

from . import _native, _probe
from ._devices import (
    Accelerator,
    DeviceManager,
    cuda_available,
    get_accelerator,
    metal_available,
)
from ._images import ImageSource
from ._info import Backend, Device, DeviceInfo, DeviceType
from ._model import ChatAbilities, Model, Ranked, Settings, load
from ._placement import ExpertCacheCounts, Share
from ._reply import Event, Logprob, Reply, Stream, ToolCall
from ._tensor import Tensor
from ._training import Finetuned, TrainingSettings, TrainingStep, finetune
from .errors import (
    ContextLengthError,
    DeviceError,
    DTypeError,
    InputError,
    ModelError,
    NotFiniteError,
    OutOfMemoryError,
    Problem,
    ShapeError,
    SurefootError,
    TransferError,
    UsageError,
)

__version__: str = _native.VERSION
__all__ = [
    "Accelerator",
    "Backend",
    "ChatAbilities",
    "ContextLengthError",
    "DTypeError",
    "Device",
    "DeviceError",
    "DeviceInfo",
    "DeviceManager",
    "DeviceType",
    "Event",
    "ExpertCacheCounts",
    "Finetuned",
    "ImageSource",
    "InputError",
    "Logprob",
    "Model",
    "ModelError",
    "NotFiniteError",
    "OutOfMemoryError",
    "Problem",
    "Ranked",
    "Reply",
    "Settings",
    "ShapeError",
    "Share",
    "Stream",
    "SurefootError",
    "Tensor",
    "ToolCall",
    "TrainingSettings",
    "TrainingStep",
    "TransferError",
    "UsageError",
    "cuda_available",
    "finetune",
    "get_accelerator",
    "load",
    "metal_available",
]

_probe.isolate()

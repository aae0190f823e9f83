"""What is known of a device, and the one inventory that every view reads."""

import enum
import json
import re
from dataclasses import dataclass, field
from typing import Any

from . import _native
from .errors import DeviceError, Problem


class DeviceType(enum.Enum):
    """The class of a device."""

    DISCRETE_GPU = "discrete"
    INTEGRATED_GPU = "integrated"
    CPU = "cpu"
    SOFTWARE = "software"


class Backend(enum.Enum):
    """The software by which a device is best known."""

    CUDA = "cuda"
    ROCM = "rocm"
    METAL = "metal"
    VULKAN = "vulkan"
    OPENCL = "opencl"
    DIRECTML = "directml"
    CPU = "cpu"


@dataclass(frozen=True)
class DeviceInfo:
    """A physical device as it was when the inventory was taken. What is not known is None."""

    device_id: int
    """Its number: GPUs first, from 0."""
    id: str
    """Its best route, such as `cuda:0`."""
    name: str
    device_type: DeviceType | None
    """None for a failing driver that named no card."""
    backend: Backend | None
    total_memory: int | None
    """Bytes."""
    memory_gb: float | None
    """The memory that is available, in units of 10⁹ bytes."""
    driver_version: str | None
    utilization: float | None
    """From 0 to 1."""
    compute_capability: tuple[int, int] | None
    multiprocessor_count: int | None
    score: int
    available: bool
    error: str | None
    """Why it is not available, or why a better route to it is closed, and what to do."""
    routes: tuple[str, ...]
    uuid: str | None


_BACKENDS = {backend.value: backend for backend in Backend} | {"dx12": Backend.DIRECTML, "nvml": Backend.CUDA}
_VENDORS = {"NVIDIA": Backend.CUDA, "AMD": Backend.ROCM, "Apple": Backend.METAL}


def _info(number: int, entry: dict[str, Any]) -> DeviceInfo:
    names = [alias for alias in entry["aliases"] if alias.startswith("rocm")] + [entry["id"]]
    free, capability = entry["memory"]["free"], entry["compute_capability"]
    return DeviceInfo(
        device_id=number,
        id=entry["id"],
        name=entry["name"],
        device_type=DeviceType(entry["kind"]) if entry["kind"] else None,
        backend=_BACKENDS.get(names[0].partition(":")[0], _VENDORS.get(entry["vendor"])),
        total_memory=entry["memory"]["total"],
        memory_gb=None if free is None else free / 1e9,
        driver_version=entry["driver_version"],
        utilization=entry["utilization"],
        compute_capability=(capability[0], capability[1]) if capability else None,
        multiprocessor_count=entry["cores"],
        score=entry["score"],
        available=entry["status"] == "ready",
        error=str(Problem(**entry["problem"])) if entry["problem"] else None,
        routes=tuple(entry["routes"]),
        uuid=entry["uuid"],
    )


def _place(entry: dict[str, Any]) -> tuple[object, ...]:
    """An order that free memory does not change, so that a device keeps its number."""
    group = {"cpu": 1, "software": 2}.get(entry["kind"], 0)
    padded = re.sub(r"\d+", lambda digits: digits[0].zfill(4), entry["id"])
    return group, entry["status"] != "ready", entry["kind"] != "discrete", padded


class Inventory:
    """Every device by falling score. Drivers are probed only the first time, or with `refresh`."""

    def __init__(self, refresh: bool = False) -> None:
        document, self.best_id = _native.inventory(refresh)
        entries = json.loads(document)["devices"]
        numbered = sorted(entries, key=_place)
        self.devices = [_info(numbered.index(entry), entry) for entry in entries]

    def get(self, device_id: int | str) -> DeviceInfo:
        """By number, or by any name that `--device` takes."""
        wanted = _native.find_device(device_id) if isinstance(device_id, str) else device_id
        for device in self.devices:
            if wanted in (device.id, device.device_id):
                return device
        known = ", ".join(sorted(f"{device.device_id} ({device.id})" for device in self.devices))
        raise DeviceError(
            f"cannot find device {device_id}", "no device has that number", f"Use one of {known}."
        )


@dataclass(frozen=True)
class Device:
    """The device that a model or a tensor is on. Its string is its id."""

    id: str
    name: str
    kind: str
    """`discrete`, `integrated`, `cpu` or `software`."""
    kernels: str
    passed_over: tuple[tuple[str, Problem], ...] = field(default=(), compare=False, repr=False)
    """Each better device that is not used, and why."""

    def __str__(self) -> str:
        return self.id


OPEN: dict[str, _native.Device] = {}
"""By route. A device stays open, as in PyTorch, so that its peak is known and it need not start again."""


def opened(native: _native.Device) -> Device:
    passed_over = tuple((name, Problem(*problem)) for name, problem in native.passed_over())
    device = Device(*native.describe(), passed_over)
    OPEN[device.id] = native
    return device


def request_for(device: "str | int | Device | DeviceInfo | None") -> str:
    """A device in any form, as `--device` takes it. None is the current one."""
    if isinstance(device, int):
        device = Inventory().get(device)
    return _native.current_request() if device is None else device if isinstance(device, str) else device.id

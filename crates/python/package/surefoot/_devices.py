"""Two views of the one inventory. Any thread may use them, and neither starts a driver in this process."""

import logging

from . import _native, _torch
from ._info import OPEN, DeviceInfo, Inventory, request_for
from .errors import DeviceError


class DeviceManager:
    """Chooses a device for PyTorch code."""

    @staticmethod
    def get_instance() -> "DeviceManager":
        """The process's manager."""
        return _MANAGER

    def get_best_device(self) -> DeviceInfo:
        """The working device with the highest score."""
        inventory = Inventory()
        return inventory.get(inventory.best_id)

    def get_all_devices(self) -> list[DeviceInfo]:
        """Every device by falling score, the broken and the hidden ones too."""
        return Inventory().devices

    def get_pytorch_device(self, device: str | int | DeviceInfo | None = None) -> str:
        """What to give to `torch.device` or `.to()`: `cuda`, `cuda:1`, `mps` or `cpu`.

        `device` is `auto`, `gpu`, `cpu`, an id or a chain. By default it is the selected device, or else
        SUREFOOT_DEVICE, or else `auto`. Only `auto` and chains pass a device over, and they log why.
        Where PyTorch is installed, a child process first proves that it computes on that very card.
        """
        return _torch.choose(request_for(device))

    def log_device_info(self) -> None:
        """Logs a line for each device: at INFO, or at WARNING if it has a fault."""
        for device in self.get_all_devices():
            memory = "" if device.memory_gb is None else f", {device.memory_gb:.1f} GB free"
            line = f"device {device.device_id}: {device.id} ({device.name}), score {device.score}{memory}"
            level = logging.WARNING if device.error else logging.INFO
            logging.getLogger("surefoot").log(
                level, "%s", f"{line}; {device.error}" if device.error else line
            )

    def refresh(self) -> None:
        """Probes every driver again, and forgets what PyTorch was found to do."""
        Inventory(refresh=True)
        _torch.forget()


class Accelerator:
    """Lists and selects devices. A `device_id` is a number, or a name such as `cuda:0`."""

    @property
    def devices(self) -> list[DeviceInfo]:
        """The usable devices, by number."""
        return sorted((it for it in Inventory().devices if it.available), key=lambda it: it.device_id)

    @property
    def device_count(self) -> int:
        return len(self.devices)

    @property
    def current_device(self) -> DeviceInfo:
        """What is tried first by whatever names no device."""
        return self.get_device(_native.current_request())

    @property
    def cuda_available(self) -> bool:
        return cuda_available()

    @property
    def metal_available(self) -> bool:
        return metal_available()

    def get_device(self, device_id: int | str) -> DeviceInfo:
        """That device, even if it is broken or hidden."""
        return Inventory().get(device_id)

    def select_device(self, device_id: int | str) -> DeviceInfo:
        """Makes a usable device the default of every thread. What is loaded stays where it is."""
        return self.get_device(_native.select(request_for(device_id)))

    def _or_current(self, device_id: int | str | None) -> DeviceInfo:
        return self.current_device if device_id is None else self.get_device(device_id)

    def get_memory_info(self, device_id: int | str | None = None) -> tuple[int, int]:
        """The free and the total bytes of a device now."""
        device = self._or_current(device_id)
        if memory := _native.memory_now(device.id):
            return memory
        what = f"cannot tell the free memory of {device.id}"
        raise DeviceError(what, "its driver does not report it", "Use its total_memory, if that is known.")

    def get_memory_usage(self, device_id: int | str | None = None) -> tuple[int, int]:
        """The bytes that Surefoot holds on a device now, and the most that it has held at once."""
        counts = [
            OPEN[route].held_and_peak() for route in self._or_current(device_id).routes if route in OPEN
        ]
        return sum(now for now, _ in counts), sum(peak for _, peak in counts)


_MANAGER, _ACCELERATOR = DeviceManager(), Accelerator()


def get_accelerator() -> Accelerator:
    """The process's accelerator."""
    return _ACCELERATOR


def _has_route(api: str) -> bool:
    return any(route.startswith(api) for it in Inventory().devices if it.score for route in it.routes)


def cuda_available() -> bool:
    """Whether a GPU is ready through CUDA."""
    return _has_route("cuda:")


def metal_available() -> bool:
    """Whether a GPU is ready through Metal."""
    return _has_route("metal")

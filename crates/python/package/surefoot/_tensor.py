"""Numbers on a device, to and from NumPy."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from . import _native
from ._info import OPEN, Device, DeviceInfo, opened, request_for
from .errors import ShapeError

if TYPE_CHECKING:
    from numpy.typing import ArrayLike, NDArray


def _open(device: str | int | Device | DeviceInfo | None) -> _native.Device:
    request = request_for(device)
    return OPEN.get(request) or OPEN[opened(_native.Device(request)).id]


class Tensor:
    """Numbers on one device. Every op runs there, and operands on two devices are an error."""

    # NumPy must not take a tensor to the host to compute with it.
    __array_ufunc__ = None

    def __init__(self, native: _native.Tensor) -> None:
        """Tensors come from `from_numpy`, from each other and from `Model.forward`."""
        self._native = native

    @staticmethod
    def from_numpy(array: ArrayLike, device: str | int | Device | DeviceInfo | None = None) -> Tensor:
        """Copies float16, float32 or (to the CPU alone) float64 values, in any order and strides."""
        import numpy as np

        values = np.asarray(array)
        raw = values.astype(values.dtype.newbyteorder("<"), copy=False).tobytes()
        return Tensor(_native.Tensor(raw, list(values.shape), values.dtype.name, _open(device)))

    def numpy(self) -> NDArray[Any]:
        """A copy on the host. NumPy has no bfloat16, so that comes as float32."""
        import numpy as np

        source = self.astype("float32") if self.dtype == "bfloat16" else self
        return np.frombuffer(source._native.to_bytes(), source.dtype).reshape(self.shape)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        if copy is False:
            raise ValueError("a tensor cannot become an array without a copy")
        return self.numpy().astype(dtype, copy=False) if dtype else self.numpy()

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self._native.shape())

    @property
    def dtype(self) -> str:
        """`float32`, `float16`, `bfloat16` or `float64`."""
        return self._native.dtype()

    @property
    def device(self) -> Device:
        return opened(self._native.device())

    def to(self, device: str | int | Device | DeviceInfo) -> Tensor:
        """A copy on another device."""
        return Tensor(self._native.to_device(_open(device)))

    def astype(self, dtype: str) -> Tensor:
        return Tensor(self._native.cast(dtype))

    def _axis(self, axis: int) -> int:
        rank = len(self.shape)
        if not -rank <= axis < rank:
            raise ShapeError(f"cannot use axis {axis}", f"the shape is {self.shape}", "Name one that it has.")
        return axis % rank

    def reshape(self, shape: Sequence[int]) -> Tensor:
        if any(side < 0 for side in shape):
            raise ShapeError(f"cannot reshape to {tuple(shape)}", "a side is negative", "Give every side.")
        return Tensor(self._native.reshape(list(shape)))

    def transpose(self, first: int = -2, second: int = -1) -> Tensor:
        return Tensor(self._native.transpose(self._axis(first), self._axis(second)))

    def narrow(self, axis: int, start: int, length: int) -> Tensor:
        """A part of one axis, so that only that part need come to the host."""
        return Tensor(self._native.narrow(self._axis(axis), start, length))

    def softmax(self, axis: int = -1) -> Tensor:
        return Tensor(self._native.softmax(self._axis(axis)))

    def sum(self, axis: int) -> Tensor:
        return Tensor(self._native.sum(self._axis(axis)))

    def _combine(self, sign: str, other: Tensor | float) -> Tensor:
        return Tensor(self._native.combine(sign, other._native if isinstance(other, Tensor) else other))

    def __add__(self, other: Tensor | float) -> Tensor:
        return self._combine("+", other)

    def __sub__(self, other: Tensor | float) -> Tensor:
        return self._combine("-", other)

    def __mul__(self, other: Tensor | float) -> Tensor:
        return self._combine("*", other)

    def __truediv__(self, other: Tensor | float) -> Tensor:
        return self._combine("/", other)

    __radd__, __rmul__ = __add__, __mul__

    def __matmul__(self, other: Tensor) -> Tensor:
        return Tensor(self._native.matmul(other._native)) if isinstance(other, Tensor) else NotImplemented

    def __repr__(self) -> str:
        return f"Tensor(shape={self.shape}, dtype={self.dtype}, device={self.device})"

"""Exceptions that say what failed, why, and what to do."""

from typing import NamedTuple


class Problem(NamedTuple):
    """A fault in three parts."""

    what: str
    why: str
    fix: str

    def __str__(self) -> str:
        return f"{self.what}: {self.why.rstrip('.')}. {self.fix}"


class SurefootError(Exception):
    """The base of them all. `expected` and `actual` are set where one thing was found in another's place."""

    def __init__(self, what: str, why: str, fix: str, expected: str | None = None, actual: str | None = None):
        super().__init__(what, why, fix, expected, actual)
        self.what, self.why, self.fix, self.expected, self.actual = what, why, fix, expected, actual

    def __str__(self) -> str:
        return str(Problem(self.what, self.why, self.fix))


class UsageError(SurefootError, ValueError):
    """A setting is out of range, or settings contradict each other."""


class DeviceError(SurefootError, RuntimeError):
    """The device is missing or broken, or refuses the work."""


class OutOfMemoryError(DeviceError):
    """The device has too little memory."""


class ModelError(SurefootError):
    """The model is missing, damaged, unsupported or past a stated limit."""


class InputError(SurefootError, ValueError):
    """A prompt, a token or a schema cannot be used."""


class ContextLengthError(InputError):
    """The tokens do not fit in the context."""


class ShapeError(SurefootError, ValueError):
    """Sizes or dimensions that must agree do not."""


class DTypeError(SurefootError, TypeError):
    """Number types that must agree do not, or the device lacks one."""


class NotFiniteError(SurefootError, ArithmeticError):
    """A result is infinite or not a number."""


class TransferError(SurefootError):
    """The disk or the network failed."""


_KINDS: dict[str, type[SurefootError]] = {
    "Usage": UsageError,
    "Device": DeviceError,
    "OutOfMemory": OutOfMemoryError,
    "Model": ModelError,
    "Input": InputError,
    "ContextLength": ContextLengthError,
    "Shape": ShapeError,
    "Dimension": ShapeError,
    "DType": DTypeError,
    "NotFinite": NotFiniteError,
    "Io": TransferError,
}


def _of_kind(
    kind: str, problem: tuple[str, str, str], expected: str | None, actual: str | None
) -> SurefootError:
    """The native module calls this."""
    return _KINDS.get(kind, SurefootError)(*problem, expected, actual)

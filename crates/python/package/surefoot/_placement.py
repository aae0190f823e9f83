"""Where a model lies, and the limits that decide it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from .errors import UsageError


class Share(NamedTuple):
    """What one device holds of a model. Sizes are in bytes."""

    id: str
    weights: int
    memory: int
    """All that the model takes there."""
    holds: str


class ExpertCacheCounts(NamedTuple):
    """How often a card had an expert that a token chose."""

    hits: int
    misses: int
    """The CPU computed these."""

    @property
    def hit_rate(self) -> float | None:
        """From 0 to 1, or None while nothing has been counted."""
        return self.hits / (self.hits + self.misses) if self.hits + self.misses else None


def limits(memory_limit: Mapping[str, int | str] | None) -> list[tuple[str, int | str]]:
    """The keyword `memory_limit`, as the native module takes it."""
    if memory_limit is None:
        return []
    if not isinstance(memory_limit, Mapping):
        raise TypeError('memory_limit must map devices to sizes, as in {"cuda:0": "12GB"}')
    for name, size in memory_limit.items():
        if not isinstance(size, int | str):
            raise TypeError(f'memory_limit takes whole bytes or text such as "12GB", not {size!r}')
        if isinstance(size, int) and not 0 <= size < 2**64:
            what = f"cannot use memory_limit for {name!r}"
            raise UsageError(what, f"{size} is not a number of bytes", "Leave it out for no limit.")
    return [(str(name), size) for name, size in memory_limit.items()]

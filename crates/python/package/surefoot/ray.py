"""Embeds or generates over a Ray Data dataset, with one model for each actor. Needs `surefoot[ray]`.

Ray schedules the actors, gives each its GPU, and repeats the work of one that dies. An actor that lacks its
device fails the job: it never computes anywhere else.
"""

from __future__ import annotations

import math
import os
from collections.abc import Mapping
from typing import Any

from ._model import load
from .errors import InputError, UsageError

try:
    import pyarrow
    import ray.data
except ImportError as error:
    raise ImportError('surefoot.ray needs Ray: pip install "surefoot[ray]"') from error

__all__ = ["embed", "generate"]

_BLOCK_BATCHES = 4


def _assigned_gpu() -> str:
    """Ray masks all but an actor's own card. Naming its maker keeps an integrated GPU from standing in."""
    if os.environ.get("HIP_VISIBLE_DEVICES") or os.environ.get("ROCR_VISIBLE_DEVICES"):
        return "rocm"
    return "cuda" if os.environ.get("CUDA_VISIBLE_DEVICES") else "gpu"


class _Worker:
    def __init__(
        self, model: str, loading: dict[str, Any], columns: tuple[str, str], settings: dict[str, Any]
    ):
        loading = loading | {"device": loading["device"] or _assigned_gpu()}
        self.model = load(model, **loading)
        (self.column, self.output_column), self.settings = columns, settings

    def __call__(self, rows: pyarrow.Table) -> pyarrow.Table:
        if self.column not in rows.column_names or self.output_column in rows.column_names:
            what = f"cannot read {self.column!r} and add {self.output_column!r}"
            raise InputError(what, f"the columns are {rows.column_names}", "Set column or output_column.")
        texts = ["" if text is None else text for text in rows[self.column].to_pylist()]
        if self.model.task == "generate":
            results = pyarrow.array(
                [it.text for it in self.model.generate(texts, **self.settings)], pyarrow.string()
            )
        else:
            vectors = self.model.embed(texts, **self.settings)
            results = pyarrow.FixedSizeListArray.from_arrays(vectors.reshape(-1), vectors.shape[1])
        return rows.append_column(self.output_column, results)


def _map(
    task: str,
    dataset: ray.data.Dataset,
    model: str | os.PathLike[str],
    columns: tuple[str, str],
    *,
    device: str | None = None,
    actors: int = 1,
    num_gpus: float | None = None,
    num_cpus: float = 1,
    batch_size: int = 256,
    load_options: Mapping[str, Any] | None = None,
    **settings: Any,
) -> ray.data.Dataset:
    name = (device or "gpu").strip().lower()
    if name == "auto" or "," in name:
        why = "a worker could then crawl on a lesser device"
        raise UsageError(f"cannot use the device {device!r} with Ray", why, 'Leave it out, or give "cpu".')
    gpus = (0 if name == "cpu" else 1) if num_gpus is None else num_gpus
    if gpus == 0 and name == "gpu":
        raise UsageError("cannot use num_gpus=0", "Ray would assign no GPU", 'Give device="cpu" for the CPU.')
    loading = {"threads": max(1, math.floor(num_cpus)), **(load_options or {})}
    loading |= {"task": task, "device": None if name == "gpu" else name}
    if actors > 1:
        # A block goes to one actor, and Ray reads many small files as one block.
        dataset = dataset.repartition(target_num_rows_per_block=_BLOCK_BATCHES * batch_size)
    return dataset.map_batches(
        _Worker,
        fn_constructor_args=(os.fspath(model), loading, columns, settings),
        compute=ray.data.ActorPoolStrategy(size=actors),
        batch_format="pyarrow",
        batch_size=batch_size,
        num_cpus=num_cpus,
        num_gpus=gpus,
    )


def embed(
    dataset: ray.data.Dataset,
    model: str | os.PathLike[str],
    column: str = "text",
    output_column: str = "embedding",
    **options: Any,
) -> ray.data.Dataset:
    """Adds a column of vectors. A null is embedded as the empty text.

    `options` are `device` (by default the GPU that Ray assigns), `actors` (1), `num_gpus` and `num_cpus` (1
    each, for an actor), `batch_size` (256 rows), `load_options` for `load`, and those of `Model.embed`.
    """
    return _map("embed", dataset, model, (column, output_column), **options)


def generate(
    dataset: ray.data.Dataset,
    model: str | os.PathLike[str],
    column: str = "prompt",
    output_column: str = "reply",
    **options: Any,
) -> ray.data.Dataset:
    """Adds a column of replies. `options` are those of `embed`, with the keywords of `Model.generate`."""
    return _map("generate", dataset, model, (column, output_column), **options)

#!/usr/bin/env python3
"""Write grids.bin, the points of the lattice formats, from the `gguf` package.

The points are data of the GGML project: copyright (c) 2023-2026 The ggml authors, under the MIT licence.
`Lattice::grid` in lattice.rs says how a point is packed.

    pip install gguf
    python crates/core/src/format/make_grids.py
"""

from pathlib import Path

import numpy as np
from gguf import quants

# In the order in which lattice.rs reads them. IQ1_M has the grid of IQ1_S.
FORMATS = [quants.IQ3_S, quants.IQ3_XXS, quants.IQ2_S, quants.IQ2_XS, quants.IQ2_XXS, quants.IQ1_S]


def main() -> None:
    words = b""
    for kind in FORMATS:
        kind.init_grid()
        codes = np.searchsorted(kind.grid_map, np.reshape(np.asarray(kind.grid), kind.grid_shape))
        shifts = np.array([8 * (i % 4) + 4 * (i // 4) for i in range(codes.shape[1])])
        words += (codes << shifts).sum(axis=1).astype("<u4").tobytes()
    Path(__file__).with_name("grids.bin").write_bytes(words)


if __name__ == "__main__":
    main()

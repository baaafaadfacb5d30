"""A random permutation that is never held in memory: any part of it is computed when it is wanted."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

Indices = NDArray[np.int64]

_ROUNDS = 6


class Permutation:
    """A Feistel network over the cells of a grid that just holds `size` numbers. Its round functions are tables."""

    def __init__(self, size: int, key: Sequence[int]) -> None:
        self.size = size
        self._bits = max(1, (size - 1).bit_length() // 2)
        self._width = 1 << self._bits
        self._height = max(2, math.ceil(size / self._width))
        random = np.random.default_rng(key)
        self._tables = [
            (random.integers(self._height, size=self._width), random.integers(self._width, size=self._height))
            for _ in range(_ROUNDS // 2)
        ]

    def _step(self, values: Indices) -> Indices:
        row, column = values >> self._bits, values & (self._width - 1)
        for by_column, by_row in self._tables:
            row += by_column.take(column)
            row -= self._height * (row >= self._height)
            column ^= by_row.take(row)
        return row << self._bits | column

    def __getitem__(self, positions: Indices) -> Indices:
        values = self._step(positions)
        # The grid has a few cells too many. Stepping on from one of those comes back inside.
        while len(outside := np.flatnonzero(values >= self.size)):
            values[outside] = self._step(values[outside])
        return values

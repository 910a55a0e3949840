"""A stored array that keeps count of what is done to it."""

import numpy as np


class Counted:
    """`counts` has how often each element was read or written, which must be in whole chunks."""

    def __init__(self, array, chunks=None):
        self.array, self.shape, self.dtype, self.chunks = array, array.shape, array.dtype, chunks
        self.counts, self.sizes = np.zeros(array.shape, int), []

    @classmethod
    def drawn(cls, random, array):
        chunks = tuple(int(random.integers(1, min(n, 5) + 1)) for n in array.shape)
        return cls(array, chunks if random.integers(2) else None)

    def _count(self, index):
        for cut, chunk, size in zip(index, self.chunks or (), self.shape, strict=False):
            assert cut.start % chunk == 0, (index, self.chunks)
            assert cut.stop % chunk == 0 or cut.stop == size, (index, self.chunks)
        self.counts[index] += 1
        self.sizes.append(self.array[index].nbytes)

    def __getitem__(self, index):
        self._count(index)
        return self.array[index].copy()

    def __setitem__(self, index, value):
        self._count(index)
        self.array[index] = value


class Failing(Counted):
    """It fails after some accesses."""

    def __init__(self, array, after):
        super().__init__(array)
        self._after = after

    def _count(self, index):
        if len(self.sizes) >= self._after:
            raise OSError(5, "Input/output error")
        super()._count(index)

"""Slabs and rounds, against NumPy on the numbers of the elements."""

import math

import numpy as np
import pytest

from redist.typesys.via import slabs
from redist.typesys.via.pieces import Piece
from redist.typesys.via.slabs import Rounds, Storage


def problem(seed):
    random = np.random.default_rng(seed)
    shape = tuple(random.integers(1, 14, random.integers(1, 4)).tolist())
    chunks = tuple(random.integers(1, 6, len(shape)).tolist()) if seed % 2 else None
    storage = Storage(shape, 2**13, chunks)
    ends = (sorted(random.choice(n + 1, 2, replace=False).tolist()) for n in shape)
    box = storage.widened(tuple(range(*each) for each in ends)) if seed % 3 else slabs.whole(shape)
    return random, storage, box, storage.nbytes(storage.grain) * int(random.integers(1, 30))


def addresses(piece):
    """All that it reads, and all that it writes."""
    trips = np.indices(piece.shape).reshape(len(piece.loops), math.prod(piece.shape))
    steps = np.array(piece.loops, int).reshape(-1, 3)
    return piece.read + steps[:, 1] @ trips, piece.write + steps[:, 2] @ trips


def assert_whole_chunks(box, storage):
    for r, chunk, size in zip(box, storage.grain, storage.shape, strict=True):
        assert r.start % chunk == 0
        assert r.stop % chunk == 0 or r.stop == size


@pytest.mark.parametrize("seed", range(40))
def test_slabs_cover_a_box_once(seed):
    _, storage, box, most = problem(seed)
    counts = np.zeros(storage.shape, int)
    for slab in storage.slabs(box, most):
        assert_whole_chunks(slab, storage)
        assert storage.nbytes(slabs.extent(slab)) <= most
        counts[slabs.index(slab)] += 1
    assert (counts[slabs.index(box)] == 1).all()
    assert counts.sum() == math.prod(slabs.extent(box))


@pytest.mark.parametrize("seed", range(150))
def test_the_pieces_of_rounds_find_each_element_in_its_readers_slab(seed):
    random, storage, box, most = problem(seed)
    readers, devices = int(random.choice([1, 2, 3, 4, 6, 8])), int(random.choice([1, 2, 3]))
    active = int(random.choice([readers, random.integers(1, readers + 1)]))
    rounds = Rounds.of(storage, box, most, active, readers, devices)
    rounds = rounds.adjoining() if seed % 5 == 0 else rounds
    layout, numbers = rounds.layout(range(readers * devices)), np.arange(math.prod(storage.shape))
    assert layout.even
    assert rounds.nbytes <= most or rounds.slab == tuple(map(min, storage.grain, rounds.tile))

    found = np.full(numbers.size, -1)
    for first in rounds.rounds():
        staged = np.full(layout.shape, -1)
        for reader in range(readers):
            if own := rounds.own(first, reader):
                assert reader < active
                assert_whole_chunks(own, storage)
                corner = [cut.start for cut in layout.index(reader * devices)]
                place = tuple(slice(at, at + len(r)) for at, r in zip(corner, own, strict=True))
                staged[place] = numbers.reshape(storage.shape)[slabs.index(own)]
        for piece in rounds.staged(first, Piece.whole(0, numbers.size), 0):
            read, written = addresses(piece)
            assert (found[written] == -1).all()
            found[written] = staged.ravel()[read]
        padding = [addresses(piece)[1] for piece in rounds.staged(first, [], 1, b"0")]
        assert sorted(np.concatenate([[], *padding])) == list(np.flatnonzero(staged < 0))
    wanted = np.full(storage.shape, -1)
    wanted[slabs.index(box)] = numbers.reshape(storage.shape)[slabs.index(box)]
    assert (found == wanted.ravel()).all()


def test_a_plain_file_is_shared_out_in_long_runs():
    matrix = Storage((8192, 8192), 2)
    assert Rounds.of(matrix, slabs.whole(matrix.shape), 2**25, 64, 64).tile == (128, 8192)
    fields = Storage((3, 2**24), 8)
    assert Rounds.of(fields, slabs.whole(fields.shape), 2**25, 8, 8).grid == (1, 8)
    assert matrix.widened((range(8, 16), range(512))) == (range(8, 16), range(8192))
    assert fields.widened((range(3), range(2**20))) == (range(3), range(2**20))


def test_every_reader_gets_a_chunk():
    cube = Storage((1024,) * 3, 4, (256,) * 3)
    assert Rounds.of(cube, slabs.whole(cube.shape), 2**26, 64, 64).grid == (4, 4, 4)

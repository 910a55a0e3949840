"""The boxes of chains of reshapes and transposes, against NumPy."""

import math
import random

import numpy as np
import pytest

from redist import Layout, Mesh
from redist.typesys import reshapes
from redist.typesys.reshapes import Reshape, Transpose


def random_shape(rng, primes):
    shape = [1] * rng.randint(1, 4)
    for prime in primes:
        shape[rng.randrange(len(shape))] *= prime
    return tuple(shape)


def random_chain(rng, axes):
    """A shape, transposes and a shape, and a spec for both ends."""
    primes = rng.choices([2, 2, 2, 3, 3, 5, 7], k=rng.randint(2, 7))
    old, new, *shapes = (random_shape(rng, primes) for _ in range(rng.choice([2, 2, 3, 3, 4])))
    chain = tuple(Transpose(s, tuple(rng.sample(range(len(s)), len(s)))) for s in shapes)
    if chain and rng.random() < 0.5:  # so that it starts or ends with a transpose
        old, new = rng.choice([chain[0].shape, old]), rng.choice([chain[-1].inverse.shape, new])
    specs = [[() for _ in shape] for shape in (old, new)]
    for spec in specs:
        for axis in rng.sample(axes, len(axes) - (rng.random() < 0.3)):
            spec[rng.randrange(len(spec))] += (axis,)
    return old, chain, new, *specs


def through(x, chain, shape):
    for link in chain:
        x = x.reshape(link.shape).transpose(link.permutation)
    return x.reshape(shape)


def flat_tiles(x, layout):
    """Padded with zeros."""
    tiles = (x[layout.index(device)] for device in layout.mesh.devices)
    padded = (np.pad(t, [(0, n) for n in np.subtract(layout.tile_shape, t.shape)]) for t in tiles)
    return np.array([tile.ravel() for tile in padded])


def as_held(place, digits):
    if not digits:
        return place
    sizes, strides = zip(*digits, strict=True)
    return strides @ np.array(np.unravel_index(place, sizes, order="F"))


def test_the_boxes_fill_every_tile_once_and_the_price_is_what_a_device_lacks(monkeypatch):
    monkeypatch.setattr(reshapes, "_WORTH_TURNING", 1)
    for rng in map(random.Random, range(300)):
        mesh = Mesh(rng.choice([{"x": 8}, {"x": 3}, {"x": 4, "y": 2}, {"x": 2, "y": 3}]))
        old, chain, new, given, made = random_chain(rng, list(mesh.shape))
        src, dst = Layout(mesh, old, given), Layout(mesh, new, made)
        move, x = Reshape.of(src, chain, dst), 1 + np.arange(math.prod(old)).reshape(old)
        held, wanted = flat_tiles(x, src), flat_tiles(through(x, chain, new), dst)
        (tile, receiver, every), filled = move.messages(), np.zeros_like(wanted)
        for boxes in every.in_windows(rng.choice([1, 4, 1000])):
            rows = zip(boxes.message, boxes.counts, boxes.starts.T, strict=True)
            for message, (*outer, windows), starts in rows:
                index = np.indices([*outer, windows]).reshape(len(outer) + 1, -1)
                index[-1] *= boxes.window
                firsts = map(as_held, starts[:, None] + boxes.steps @ index, boxes.turned)
                here, there = (first[:, None] + np.arange(boxes.window) for first in firsts)
                filled[receiver[message], there] += held[tile[message], here]
        np.testing.assert_array_equal(filled, wanted)
        missing = max(len(np.setdiff1d(a[a > 0], b)) for a, b in zip(wanted, held, strict=True))
        assert move.most_missing() == missing or len(move.pieces) > 256


@pytest.mark.parametrize("shape", [(31_627, 31_657), (1_000_003, 1_000_033)])
def test_a_ravel_takes_three_boxes_for_a_pair_of_devices(shape):
    mesh = Mesh({"x": 32})
    src, dst = Layout(mesh, shape, [None, "x"]), Layout(mesh, [math.prod(shape)], ["x"])
    _, receiver, boxes = Reshape.of(src, (), dst).messages()
    assert np.bincount(boxes.message).max() <= 3
    assert boxes.lengths[receiver == 5].sum() == dst.tile_size


@pytest.mark.parametrize("end", [0, 1])
def test_a_transpose_at_an_end_cuts_no_pieces(end):
    shape, mesh = (31_627, 31_657), Mesh({"x": 32})
    columns, link = Layout(mesh, shape, [None, "x"]), Transpose(shape, (1, 0))
    _, _, boxes = Reshape.of(columns, (link.inverse if end else link,), columns).messages()
    assert np.bincount(boxes.message).max() <= 3


@pytest.mark.parametrize("shape", [(1000, 777), (777, 1000)])
def test_tiles_that_end_where_the_others_do_take_one_box_for_a_pair_of_devices(shape):
    vector = Layout(Mesh({"x": 8}), [math.prod(shape)], ["x"])
    _, _, boxes = Reshape.of(vector, (Transpose(shape, (1, 0)),), vector).messages()
    assert np.bincount(boxes.message).max() == 1


@pytest.mark.parametrize("windows", [1, 2, 5, 16])
def test_a_search_reaches_the_box_of_the_last_window_in_a_row(windows):
    src, dst = (Layout(Mesh({"x": 3}), shape, [None, "x"]) for shape in [(45, 77), (77, 45)])
    _, _, boxes = Reshape.of(src, (), dst).messages()
    box = np.arange(len(boxes.size)).repeat(boxes.size)
    further = np.ptp(np.lib.stride_tricks.sliding_window_view(box, windows), axis=1)
    assert boxes.reach(windows) == int(further.max()).bit_length() < boxes.depth


def test_a_chain_of_too_many_pieces_is_refused():
    shapes = (31_627, 31_657), (31_657, 31_627)
    src, dst = (Layout(Mesh({"x": 8}), shape, [None, "x"]) for shape in shapes)
    assert Reshape.of(src, (), dst) is None

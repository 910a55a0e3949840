"""The kernel for chains of reshapes and transposes, whether or not it would pay."""

import math
import random
from typing import NamedTuple

import jax
import numpy as np
import pytest
from jax.sharding import Mesh

from redist._pass.ops import reshapes
from redist._pass.planner import Planner
from redist._xla import mlir
from redist._xla.sdy import Axis, Sharding, working_on
from tests.pass_helpers import MESH, on, traffic
from tests.test_pass_kernels import noise
from tests.test_reshapes import random_chain, through

SIX = Mesh(np.reshape(jax.devices()[:6], (2, 3)), ("x", "y"))
XY, YX = ("x", "y"), ("y", "x")


class Forced(NamedTuple):
    """In tiles of the result."""

    price: float
    traffic: float
    temporaries: float


def module_of(fun, *args, mesh=MESH):
    return jax.jit(fun, in_shardings=on(mesh=mesh)).lower(*args).compiler_ir()


def sharding(spec):
    dims = ([a if isinstance(a, Axis) else Axis(a) for a in axes] for axes in spec)
    return Sharding("mesh", tuple(map(tuple, dims)))


def stacked(x, layout):
    """Each device's tile, padded with elements that belong elsewhere."""
    for device in layout.mesh.devices:
        tile = np.resize(x, layout.tile_shape)
        tile[tuple(map(slice, layout.local_shape(device)))] = x[layout.index(device)]
        yield tile


@pytest.fixture
def forced():
    """Runs the strategy's kernel on the tiles of `x` and checks every bit, unless there is none."""

    def run(fun, x, given, made, mesh=MESH, budget=None):
        module = module_of(fun, x, mesh=mesh)
        with working_on(module):
            [result], planner = mlir.returned(mlir.main(module)), Planner(module, None, budget)
            ends = sharding(given), sharding(made)
            if not (strategy := reshapes.strategy(mlir.owner(result), *ends, planner)):
                return None
            src, dst = map(planner.layout, strategy.values, strategy.shardings)

        def kernel(tile):
            return strategy.kernel.function(*strategy.kernel.parameters, "cpu", tile)

        tiles = jax.device_put(np.concatenate(list(stacked(x, src))), on(XY, mesh=mesh))
        spread = jax.shard_map(
            kernel, mesh=mesh, out_specs=jax.P(XY), in_specs=jax.P(XY), check_vma=False
        )
        compiled, wanted = jax.jit(spread).lower(tiles).compile(), fun(x)
        for device, tile in enumerate(np.split(np.asarray(compiled(tiles)), mesh.size)):
            real = tile[tuple(map(slice, dst.local_shape(device)))]
            assert real.tobytes() == wanted[dst.index(device)].tobytes()
        figures = (
            strategy.own_bytes,
            traffic(compiled),
            compiled.memory_analysis().temp_size_in_bytes,
        )
        return Forced(*(n / (dst.tile_size * x.itemsize) for n in figures))

    return run


def into(*shape):
    return lambda x: x.reshape(shape)


def deal(block):
    return lambda x: x.reshape(len(x), -1, 8, block).swapaxes(1, 2).reshape(x.shape)


def gather_back(block):
    return lambda x: x.reshape(len(x), 8, -1, block).swapaxes(1, 2).reshape(x.shape)


CASES = {
    "ravel rows": (into(-1), (1001, 40), [XY, ()], [XY]),
    "ravel columns": (into(-1), (203, 301), [(), XY], [YX]),
    "ravel a grid": (into(-1), (203, 301), ["x", "y"], [XY]),
    "unravel": (into(203, 301), (203 * 301,), [XY], [(), XY]),
    "unravel to replicas": (into(203, 301), (203 * 301,), [XY], [(), "y"]),
    "from replicas": (into(-1), (203, 301), [(), "x"], [XY]),
    "unfuse": (into(32, 3, 16, 32), (32, 1536), [(), XY], [(), (), XY, ()]),
    "fuse": (into(32, 1536), (32, 3, 16, 32), [(), (), XY, ()], [(), XY]),
    "deal": (deal(32), (16, 3072), [(), XY], [(), XY]),
    "transpose": (lambda x: x.T.ravel(), (203, 301), [XY, ()], [XY]),
    "transpose first": (lambda x: x.T.reshape(x.shape), (203, 301), [(), XY], [(), XY]),
    "transpose last": (lambda x: x.reshape(301, 203).T, (203, 301), [(), XY], [(), XY]),
    "both strided": (into(35, -1), (33, 35 * 64), [(), XY], [(), XY]),
    "sub-axes": (into(-1), (203, 301), [[Axis("x", 2, 2)], ["y", Axis("x", 1, 2)]], [XY]),
}


@pytest.mark.parametrize("case", CASES)
def test_a_chain_is_one_move_of_about_a_tile(forced, case):
    fun, shape, given, made = CASES[case]
    outcome = forced(fun, noise(shape, "float32"), given, made)
    assert outcome.price <= 1
    assert outcome.traffic <= 1.2 * outcome.price
    assert outcome.temporaries <= 2.5


@pytest.mark.parametrize(
    ("fun", "given", "made"),
    [
        (lambda x: x.T.ravel(), [XY, ()], [XY]),
        (lambda x: x.T.reshape(x.shape).T, [(), XY], [(), XY]),
    ],
)
def test_the_addresses_of_single_elements_take_less_than_a_tile(forced, fun, given, made):
    assert forced(fun, noise((400, 297), "float32"), given, made).temporaries <= 0.8


@pytest.mark.parametrize("seed", range(8))
def test_random_chains(forced, seed):
    old, chain, new, given, made = random_chain(random.Random(seed), XY)
    x, mesh = np.arange(math.prod(old), dtype="int32").reshape(old), [MESH, SIX][seed % 2]
    assert forced(lambda x: through(x.reshape(-1, 1, 1, 1, 1), chain, new), x, given, made, mesh)


def test_an_all_to_all_may_have_idle_members(forced):
    assert forced(into(4), noise((2, 2), "int32"), [XY, ()], [YX], SIX)


@pytest.mark.optimized
@pytest.mark.parametrize("dtype", ["bool", "bfloat16", "float16", "float8_e5m2", "complex128"])
def test_every_bit_is_kept(forced, dtype):
    with jax.enable_x64(dtype == "complex128"):
        assert forced(into(-1), noise((21, 29), dtype), [(), YX], [XY], SIX)


@pytest.mark.parametrize(
    ("fun", "shape", "made"),
    [
        (deal(128), (192, 3072), [(), XY]),
        (gather_back(16), (192, 3072), [(), XY]),
        (lambda x: x.reshape(192, -1, 8).swapaxes(0, 2).ravel(), (192, 3072), [XY]),
        (into(-1), (203, 3001), [XY]),
        (lambda x: x.reshape(3001, 203).T, (203, 3001), [(), XY]),
    ],
)
def test_a_budget_is_kept(forced, fun, shape, made):
    x = noise(shape, "float32")
    outcome = forced(fun, x, [(), XY], made, budget=x.nbytes // 8 // 8)
    assert outcome.temporaries <= 1 / 8
    assert outcome.traffic <= 1.25 * outcome.price


def test_a_transpose_across_both_tiles_takes_one_move(forced):
    x = noise((45 * 77,), "int16")
    assert forced(lambda x: x.reshape(45, 77).T.ravel(), x, [XY], [XY]).price <= 1


def test_a_chain_of_too_many_pieces_goes_by_way_of_a_vector(forced, monkeypatch):
    monkeypatch.setattr(reshapes, "_MOST_BOXES", 2**10)
    x, columns = noise((45, 77), "int16"), [(), XY]
    assert 1 < forced(lambda x: x.reshape(77, 45), x, columns, columns).price <= 2


def test_what_has_no_strategy(forced):
    assert not forced(into(-1), np.zeros((9, 7), "int8"), [(), ()], [()])
    assert not forced(into(-1), np.zeros((9, 7), "int8"), [(), XY], [XY], budget=1000)

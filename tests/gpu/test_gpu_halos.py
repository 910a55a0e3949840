"""Halos and stencils, compiled for H100s."""

import functools
import math

import jax
import numpy as np
import pytest
from jax import NamedSharding, P

import redist
from benchmarks import stencils
from examples import particle_mesh
from redist._xla import hlo
from tests.test_jax_halos import compiled, copies_of, least_budget

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def h100s(*shape, kind=jax.sharding.AxisType.Auto):
    devices = np.reshape(redist.target_devices("h100:8x8"), shape)
    return jax.sharding.Mesh(devices, tuple("xyz"[: len(shape)]), axis_types=(kind,) * len(shape))


@pytest.mark.parametrize("way", ["fill", "update", "add", "add in place"])
@pytest.mark.parametrize(
    ("dtype", "named"),
    [
        ("float32", {"periodic": True}),
        ("bfloat16", {"periodic": (True, False, False), "corners": False}),
    ],
)
def test_only_ghost_cells_move_and_an_update_copies_no_interior(way, dtype, named):
    program, tile = compiled(h100s(4, 4, 4), (1024,) * 3, P(*"xyz"), way, 2, dtype, **named)
    size, memory = np.dtype(dtype).itemsize, program.memory_analysis()
    ghosts = size * (260**3 - 256**3 if named.get("corners", True) else 12 * 256**2)
    assert hlo.traffic_bytes(program.as_text()) == ghosts
    assert memory.temp_size_in_bytes < 2 * ghosts and not copies_of(program, tile)
    assert memory.alias_size_in_bytes == size * math.prod(tile) * (
        way in ("update", "add in place")
    )


@pytest.mark.parametrize("way", ["fill", "add in place"])
def test_a_budget_holds(way):
    def within(budget):
        return compiled(h100s(8, 8), (1024,) * 3, P(*"xy"), way, (4, 4, 0), budget=budget)[0]

    budget = least_budget(within)
    assert within(budget).memory_analysis().temp_size_in_bytes <= budget


@pytest.mark.parametrize("case", [0, 1, 5, 9])
def test_a_padded_stencil_and_its_gradient_move_only_ghost_cells(case):
    stencil, shape, width, mode = stencils.CASES[case]
    tiles = NamedSharding(h100s(8, 8), P("x", "y"))
    x = jax.ShapeDtypeStruct(shape, "float32", sharding=tiles)
    for times, fun in enumerate(stencils.programs(stencil, width, mode), 1):
        text = redist.jit(fun, out_shardings=tiles).lower(x).compile().as_text()
        assert hlo.traffic_bytes(text) <= 1.05 * times * 4 * stencils.ghost_cells(
            tiles, shape, width
        )


def test_the_particle_mesh_solver_moves_what_it_does_by_hand():
    mesh, found = h100s(8, 8, kind=jax.sharding.AxisType.Explicit), []
    held = NamedSharding(mesh, particle_mesh.PARTICLES)
    positions = jax.ShapeDtypeStruct((8, 8, 2**20, 3), "float32", sharding=held)
    for moves in particle_mesh.WithRedist, particle_mesh.ByHand:
        energy = functools.partial(particle_mesh.energy, moves=moves(mesh, 1024))
        with jax.set_mesh(mesh):
            text = jax.jit(jax.grad(energy)).lower(positions).compile().as_text()
        found.append(hlo.traffic_bytes(text))
    assert 0 < found[0] <= found[1]

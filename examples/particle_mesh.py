"""A particle-mesh solver on JAX: paint particles on a grid, solve Poisson's equation, and take the
gradient of their energy, which gives the forces on them.

Each device has a pencil of the grid and the particles in it. Their clouds reach into its ghost
cells. The result is checked against one device, and the traffic against collectives by hand.

    python examples/particle_mesh.py [--size 64]
"""

import argparse
import itertools

import jax
import jax.numpy as jnp
import numpy as np
from jax import NamedSharding, P, lax

import redist

GHOSTS = 2  # a particle may stray one cell from its pencil, and its cloud is one more
PENCILS = {2: P("x", "y", None), 1: P("x", None, "y"), 0: P(None, "x", "y")}
GRID = PARTICLES = PENCILS[2]  # the particles of the device at (i, j) are positions[i, j]


def clouds(positions, corner, shape):
    """The eight cells around each particle, in a tile that starts at `corner`, with weights."""
    for offset in itertools.product((0, 1), repeat=3):
        cell = jnp.floor(positions) + jnp.array(offset)
        index = (cell.astype(int) - corner) % jnp.array(shape)
        yield tuple(jnp.moveaxis(index, -1, 0)), (1 - jnp.abs(positions - cell)).prod(-1)


def paint(positions, corner, shape):
    density = jnp.zeros(shape)
    for index, weight in clouds(positions, corner, shape):
        density = density.at[index].add(weight)
    return density


def read(field, positions, corner):
    return sum(field[index] * weight for index, weight in clouds(positions, corner, field.shape))


def green(size):
    """The inverse of the Laplacian, on each wave."""
    k = 2 * jnp.pi * jnp.fft.fftfreq(size)
    squares = k[:, None, None] ** 2 + k[:, None] ** 2 + k**2
    return -1 / jnp.where(squares == 0, jnp.inf, squares)


def energy(positions, moves):
    size, mesh = moves.size, jax.sharding.get_abstract_mesh()
    tile = size // mesh.shape["x"], size // mesh.shape["y"]
    padded = (*(n + 2 * GHOSTS for n in tile), size)

    def on_tiles(fun, spec):
        return jax.shard_map(fun, out_specs=spec)

    def corner():
        x, y = (lax.axis_index(axis) * n - GHOSTS for axis, n in zip("xy", tile, strict=True))
        return jnp.array([x, y, 0])

    def transformed(x, fft, dims):
        for old, dim in zip([dims[0], *dims], dims, strict=False):
            x = x if old == dim else moves.turn(x, old, dim)
            x = on_tiles(lambda t, dim=dim: fft(t, axis=dim), PENCILS[dim])(x)
        return x

    density = moves.add(on_tiles(lambda p: paint(p, corner(), padded), GRID)(positions))
    waves = transformed(density, jnp.fft.fft, (2, 1, 0)) * green(size)
    potential = moves.fill(transformed(waves, jnp.fft.ifft, (0, 1, 2)).real)
    return on_tiles(lambda f, p: read(f, p, corner()), PARTICLES)(potential, positions).sum() / 2


class WithRedist:
    def __init__(self, mesh, size):
        grid = redist.Layout.from_jax(NamedSharding(mesh, GRID), (size,) * 3)
        self.halo = redist.CustomLayout.with_halo(grid, (GHOSTS, GHOSTS, 0), periodic=True)
        self.size = size

    def fill(self, field):
        return redist.redistribute(field, self.halo)

    def add(self, padded):
        return redist.redistribute(padded, GRID, src=self.halo, op="add")

    def turn(self, x, old, new):
        return redist.redistribute(x, PENCILS[new])


class ByHand:
    """Two permutes for each dimension, which carry the corners along, and all-to-alls."""

    def __init__(self, mesh, size):
        self.size = size

    def fill(self, field):
        @jax.shard_map(out_specs=GRID)
        def exchange(t):
            for axis in "xy":
                low, high = from_neighbours(t[-GHOSTS:], t[:GHOSTS], axis)
                t = jnp.concatenate([low, t, high]).swapaxes(0, 1)
            return t

        return exchange(field)

    def add(self, padded):
        @jax.shard_map(out_specs=GRID)
        def exchange(t):
            for axis in "xy":
                low, high = from_neighbours(t[-GHOSTS:], t[:GHOSTS], axis)
                t = t[GHOSTS:-GHOSTS].at[:GHOSTS].add(low).at[-GHOSTS:].add(high).swapaxes(0, 1)
            return t

        return exchange(padded)

    def turn(self, x, old, new):
        def swap(t):
            return lax.all_to_all(t, PENCILS[old][new], old, new, tiled=True)

        return jax.shard_map(swap, out_specs=PENCILS[new])(x)


def from_neighbours(forward, backward, axis):
    n = lax.axis_size(axis)
    pairs = [(i, (i + 1) % n) for i in range(n)]
    return lax.ppermute(forward, axis, pairs), lax.ppermute(
        backward, axis, [p[::-1] for p in pairs]
    )


def on_one_device(positions, size):
    density = paint(positions, 0, (size,) * 3)
    potential = jnp.fft.ifftn(jnp.fft.fftn(density) * green(size)).real
    return read(potential, positions, 0).sum() / 2


def main():
    parser = argparse.ArgumentParser(description="A particle-mesh solver on 8 devices.")
    parser.add_argument("--size", type=int, default=64, help="cells a side; a multiple of 8")
    size = parser.parse_args().size
    jax.config.update("jax_num_cpu_devices", 8)

    tile = np.array([size // 4, size // 2, size])
    corners = np.stack(np.mgrid[:4, :2, :1], -1) * tile
    positions = corners + np.random.default_rng(0).uniform(-1, tile + 1, (4, 2, size**2, 3))
    expected = jax.jit(jax.grad(on_one_device), static_argnums=1)(positions, size)
    with jax.set_mesh(mesh := jax.make_mesh((4, 2), ("x", "y"))):
        positions = redist.redistribute(positions, PARTICLES)
        for moves in WithRedist(mesh, size), ByHand(mesh, size):
            gradient = jax.jit(jax.grad(lambda p, moves=moves: energy(p, moves)))
            error = np.abs(np.asarray(gradient(positions)) - np.asarray(expected)).max()
            assert error < 1e-4 * np.abs(np.asarray(expected)).max(), error
            traffic = redist.audit(gradient, positions).traffic_bytes
            print(f"{type(moves).__name__}: forces as on one device, {traffic} bytes received")


if __name__ == "__main__":
    main()

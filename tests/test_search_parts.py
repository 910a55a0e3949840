"""The search's solver against brute force, and its prices against the planner's lower bound."""

import itertools
import math
import tracemalloc

import jax
import numpy as np
import pytest
from scipy import optimize

import redist
from redist._pass.entry import program
from redist._pass.options import PassOptions
from redist._pass.rewrite.draft import Draft
from redist._pass.search import solver
from redist._pass.search.prices import Prices
from redist._xla import mlir
from redist._xla.sdy import Axis, Sharding, working_on
from redist.typesys import bounds


def network(seed, edges, labels=(1, 2, 3, 4), high=100, forbidden=0.0):
    """Costs are integers below `high`, so a small one gives ties. The start is never forbidden."""
    rng = np.random.default_rng(seed)
    sizes = rng.choice(labels, 1 + max(map(max, edges)))
    start = [int(rng.integers(size)) for size in sizes]

    def costs(*nodes):
        table = rng.integers(high, size=sizes[list(nodes)]).astype(float)
        banned = rng.random(table.shape) < forbidden
        banned[tuple(start[node] for node in nodes)] = False
        return np.where(banned, np.inf, table)

    return [costs(i) for i in range(len(sizes))], {edge: costs(*edge) for edge in edges}, start


def all_costs(alone, pairs):
    """With one dimension for each node."""
    labels = np.ix_(*(range(len(costs)) for costs in alone))
    total = sum(costs[label] for costs, label in zip(alone, labels, strict=True))
    return total + sum(costs[labels[i], labels[j]] for (i, j), costs in pairs.items())


def found_and_least(alone, pairs, start):
    costs = all_costs(alone, pairs)
    return costs[tuple(solver.solve(alone, pairs, start))], costs.min()


RING = [(i, (i + 1) % 7) for i in range(7)]
FOLDING = {
    "tree": [(i, (i - 1) // 2) for i in range(1, 8)],
    "ring": RING,
    "ring with chords": [*RING, (0, 3), (6, 3)],
    "loops and edges both ways": [(0, 0), (0, 1), (1, 0), (1, 2), (2, 2), (4, 3)],
}
CLIQUE = list(itertools.combinations(range(7), 2))
COSTS = [{}, {"high": 3}, {"forbidden": 0.3}]


@pytest.mark.parametrize("costs", COSTS, ids=str)
@pytest.mark.parametrize("name", FOLDING)
def test_a_network_that_folds_is_solved_exactly(name, costs):
    for seed in range(20):
        found, least = found_and_least(*network(seed, FOLDING[name], **costs))
        assert found == least


@pytest.mark.parametrize("costs", COSTS, ids=str)
def test_a_clique_is_solved_to_within_highs_s_gap(costs, monkeypatch):
    asked, milp = [], optimize.milp
    monkeypatch.setattr(optimize, "milp", lambda *a, **k: asked.append(1) or milp(*a, **k))
    for seed in range(8):
        found, least = found_and_least(*network(seed, CLIQUE, (3, 4), **costs))
        assert found <= 1.02 * least
    assert asked


def test_a_best_start_is_not_lost_among_more_labels_than_highs_gets():
    for seed in range(4):
        alone, pairs, _ = network(seed, list(itertools.combinations(range(5), 2)), (12,))
        costs = all_costs(alone, pairs)
        found, least = found_and_least(alone, pairs, np.unravel_index(costs.argmin(), costs.shape))
        assert found == least


@pytest.mark.parametrize("edges", [RING, CLIQUE], ids=["ring", "clique"])
def test_a_forbidden_start_is_left(edges):
    for seed in range(5):
        alone, pairs, start = network(seed, edges, (3,), forbidden=0.2)
        start[0] = (start[0] + 1) % 3
        alone[0][start[0]] = np.inf
        found, least = found_and_least(alone, pairs, start)
        assert found <= 1.02 * least < np.inf


def test_nodes_of_many_labels_take_no_table_of_all_their_triples():
    """A thin slice of three dimensions has thousands of choices on 8 x 8 devices."""
    given = network(0, [(0, 1), (1, 2), (2, 0)], (300,), high=2)
    tracemalloc.start()
    solver.solve(*given)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 300**3 * 8 / 2


def test_the_costs_are_left_as_they_were():
    given, again = (network(0, [*CLIQUE, (1, 1)], (1, 3)) for _ in range(2))
    solver.solve(*given)
    np.testing.assert_equal(given, again)


def specs(names, rank):
    """Each way to give some of these axes to dimensions, in each order."""
    for order in itertools.permutations(names):
        for places in itertools.product(range(rank + 1), repeat=len(names)):
            dealt = list(zip(order, places, strict=True))
            yield tuple(tuple(name for name, at in dealt if at == d) for d in range(rank))


@pytest.mark.parametrize(("sizes", "rank"), [((4, 2), 3), ((2, 3), 2), ((2, 4), 2), ((2, 2, 2), 2)])
def test_the_price_of_an_even_reshard_has_the_least_traffic_of_any_plan(sizes, rank):
    axes, shape = dict(zip("abc", sizes, strict=False)), (24,) * rank
    devices = jax.devices()[: math.prod(sizes)]
    split = jax.NamedSharding(jax.sharding.Mesh(np.reshape(devices, sizes), (*axes,)), jax.P("a"))
    x = jax.ShapeDtypeStruct(shape, "int16", sharding=split)
    module, options = jax.jit(abs).lower(x).compiler_ir(), PassOptions.parse()
    every = list(dict.fromkeys(specs(axes, rank)))
    with working_on(module):
        draft = Draft(module, options, program.target(options, "cpu", devices), "")
        prices, mesh = Prices(draft.graph, draft.target.machine), draft.planner.main_mesh
        [value] = mlir.returned(mlir.main(draft.graph.module))
        lying = [Sharding(mesh, tuple(tuple(map(Axis, dim)) for dim in spec)) for spec in every]
        numbers = prices.numbers(value, lying)
        found = prices.reshards(value, numbers, numbers).traffic
    layouts = [redist.Layout(redist.Mesh(axes), shape, spec) for spec in every]
    expected = [[2 * bounds.lower_bound(src, dst) for dst in layouts] for src in layouts]
    np.testing.assert_array_equal(found, expected)

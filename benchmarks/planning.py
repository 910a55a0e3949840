"""Cold planning from 8 to 65,536 devices, and what Z3 buys.

python -m benchmarks.planning scale
python -m benchmarks.planning solver
"""

import argparse
import statistics
import time
from collections.abc import Iterator

import redist
from benchmarks.problems import mesh_of, random_problems
from redist.synthesis import search
from redist.synthesis.problem import Problem
from redist.typesys.printing import table

SCALES = ["2x2x2", "4x6", "4x4x4", "2x8x4x4", "3x5x7x12", "8x8x8x8", "16x16x16", "16x16x16x16"]


def scale(count: int, seed: int) -> Iterator[list[str]]:
    yield ["mesh", "devices", "strategy", "median ms", "over 8 devices", "worst ms"]
    for strategy in ("auto", "collectives"):
        medians = []
        for name in SCALES:
            mesh, times = mesh_of(name), []
            problems = random_problems(mesh, count, 2**26, seed, ranks=range(1, 9))
            for _, src, dst, dtype, _ in {p[1:3]: p for p in problems}.values():  # none is cached
                start = time.perf_counter()
                redist.plan(src, dst, dtype, strategy=strategy)
                times.append(1e3 * (time.perf_counter() - start))
            medians.append(statistics.median(times))
            figures = (medians[-1], medians[-1] / medians[0], max(times))
            yield [name, str(mesh.size), strategy, *(f"{figure:.1f}" for figure in figures)]


def solver(count: int, seed: int) -> Iterator[list[str]]:
    """Each figure is for the cheap searches alone, then with Z3."""
    yield ["mesh", "Z3 ran", "improved", "permutes", "traffic / bound", "proved optimal"]
    for name in SCALES[:5]:
        ran = improved = 0
        plans: dict[bool, list[redist.Plan]] = {False: [], True: []}
        for _, src, dst, dtype, _ in random_problems(mesh_of(name), count, 2**26, seed):
            problem = Problem.of(src, dst)
            assert problem is not None
            for use_solver, found in plans.items():
                result = search.search(problem, dtype, use_solver=use_solver)
                found.append(redist.Plan(src, dst, dtype, result.steps))
            ran, improved = ran + result.solver_ran, improved + result.solver_improved
        permutes = [sum(s.kind == "permute" for p in ps for s in p.steps) for ps in plans.values()]
        ratios = [
            statistics.geometric_mean(
                p.traffic_bytes / p.lower_bound_bytes for p in ps if p.lower_bound_bytes
            )
            for ps in plans.values()
        ]
        by_bound = sum(p.traffic_bytes == p.lower_bound_bytes for p in plans[False])
        proved = sum(p.optimal for p in plans[True])
        yield [
            name,
            f"{ran / count:.0%}",
            f"{improved / count:.0%}",
            "{} -> {}".format(*permutes),
            "{:.3f} -> {:.3f}".format(*ratios),
            f"{by_bound / count:.0%} -> {proved / count:.1%}",
        ]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("part", choices=["scale", "solver"])
    parser.add_argument("--count", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    rows = list({"scale": scale, "solver": solver}[args.part](args.count, args.seed))
    print("\n".join(table(rows, "<" + ">" * (len(rows[0]) - 1))))


if __name__ == "__main__":
    main()

"""redist.tune against an exhaustive race of the same candidates.

    python -m benchmarks.tuning jax
    mpirun -n 2 python -m benchmarks.tuning mpi

The exhaustive race times every candidate as often as the tuner may time its winner. It runs
afterwards, from scratch, so it also judges the tuner's pick by samples that the tuner never saw.
"""

import argparse
import time
from statistics import geometric_mean, median
from typing import Any

import redist
from benchmarks import problems
from redist._tune import open_testbed, race
from redist._tune.testbed import Stopwatch


def exhaustive(problem: problems.Problem, comm: Any) -> dict[redist.Plan, float]:
    """Each candidate's median time. The cost model's choice is the first."""
    with open_testbed(problem.src, problem.dst, problem.dtype, comm, {}) as testbed:
        sample, indices = Stopwatch(testbed), range(len(testbed.plans))
        rounds = [[sample(index) for index in indices] for _ in range(race.MAX_ROUNDS)]
        return dict(zip(testbed.plans, map(median, zip(*rounds, strict=True)), strict=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("backend", choices=["jax", "mpi"])
    parser.add_argument("--mebibytes", type=int, default=64, help="the array's size")
    parser.add_argument("--count", type=int, default=8, help="of random problems")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    if args.backend == "mpi":
        from benchmarks.mpi_race import COMM, heading, prime_mesh, say

        comm, mesh = COMM, prime_mesh()
        say(heading())
    else:
        import jax

        jax.config.update("jax_num_cpu_devices", 8)
        comm, mesh, say = None, problems.mesh_of("2x2x2"), print
        say(f"JAX {jax.__version__}, 8 CPU devices")

    say("\n| problem | candidates | pick / best | untuned / best | tuning s | exhaustive s |")
    say("|---" * 6 + "|")
    rows = []
    for problem in problems.random_problems(mesh, args.count, args.mebibytes << 20, args.seed):
        # Neither side pays for planning, or for making the first tiles.
        with open_testbed(problem.src, problem.dst, problem.dtype, comm, {}):
            pass
        start = time.perf_counter()
        pick = redist.tune(problem.src, problem.dst, problem.dtype, comm)
        tuned = time.perf_counter()
        if comm is None:
            jax.clear_caches()
        times = exhaustive(problem, comm)
        seconds, best = (tuned - start, time.perf_counter() - tuned), min(times.values())
        if len(times) > 1:
            rows.append((times[pick] / best, next(iter(times.values())) / best, *seconds))
            figures = " | ".join(f"{figure:.2f}" for figure in rows[-1])
            say(f"| `{problem.src}` to `{problem.dst}` | {len(times)} | {figures} |")
    picks, untuned, tuning, racing = zip(*rows, strict=True)
    say(
        f"\n{len(rows)} problems with a choice. Pick over best: {geometric_mean(picks):.2f}, at "
        f"worst {max(picks):.2f}; untuned: {geometric_mean(untuned):.2f}, at worst "
        f"{max(untuned):.2f}. Tuning took {sum(tuning) / sum(racing):.2f} of the time."
    )


if __name__ == "__main__":
    main()

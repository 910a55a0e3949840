"""`strategy="in_place"`, compiled for H100s."""

import itertools

import numpy as np
import pytest

import redist
from benchmarks.in_place import compiled, peak_tiles
from benchmarks.problems import Problem, mesh_of, of_one_size, random_problems

RANDOM = of_one_size(random_problems(mesh_of("2x2x2"), 999, 2**33, seed=2))


@pytest.mark.parametrize("problem", list(itertools.islice(RANDOM, 6)), ids=lambda each: each.name)
def test_random_problems_need_a_sixteenth(problem):
    program, *_ = compiled(problem, redist.target_devices("h100:1x8"), strategy="in_place")
    assert peak_tiles(program, problem) <= 1 + 1 / 16


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float8_e8m0fnu", "int4"])
@pytest.mark.parametrize("shape", [(2**18, 3 * 2**17), (64, 8 * (2**27 - 39))])
def test_so_do_tiles_of_over_2_to_the_31_elements(shape, dtype):
    rows, columns = (redist.Layout(mesh_of("8"), shape, s) for s in (["a"], [None, "a"]))
    problem = Problem("", rows, columns, np.dtype(dtype))
    program, *_ = compiled(problem, redist.target_devices("h100:1x8"), strategy="in_place")
    memory = program.memory_analysis()
    assert 16 * memory.temp_size_in_bytes <= memory.alias_size_in_bytes

"""What a TPU is given. No compiler for one is at hand, so these hold it to forms known to work."""

import re

import jax
import jax.numpy as jnp
import pytest
from jax import P
from jax.sharding import AbstractMesh, AxisType, NamedSharding
from jax_helpers import grid

import redist
from benchmarks import reshard_target


def exported(problem, platform="tpu", **options):
    shape = problem.src.mesh.shape
    mesh = AbstractMesh(tuple(shape.values()), tuple(shape), axis_types=(AxisType.Auto,) * 3)
    src, dst = (NamedSharding(mesh, P(*end.spec)) for end in (problem.src, problem.dst))
    x = jax.ShapeDtypeStruct(problem.src.shape, problem.dtype, sharding=src)
    move = jax.jit(lambda x: redist.redistribute(x, dst, src=src, **options))
    return jax.export.export(move, platforms=[platform])(x).mlir_module()


def costly_forms(text):
    """Those that a TPU's compiler makes a pass over memory for. Offsets are integers, and small."""
    array = r"tensor<\d+x\d+x[^>]*>"
    forms = {
        "bitcast": "stablehlo.bitcast_convert",
        "reshape": rf"stablehlo.reshape.*{array}",
        "fill": rf"stablehlo.broadcast_in_dim .* dims = \[\] .*-> {array}|dense<0.*> : {array}",
    }
    return {name for name, form in forms.items() if re.search(form, text)}


@pytest.mark.parametrize("share", [None, 4, 16])
@pytest.mark.parametrize(
    ("devices", "dtype", "strategy"),
    [
        (8, "bf16", "auto"),
        (64, "bf16", "auto"),
        (8, "bf16", "collectives"),
        (8, "float8_e4m3fn", "collectives"),
        (8, "int4", "auto"),
        (8, "bool", "exchange"),
    ],
)
def test_aligned_problems_have_no_bitcast_no_reshape_and_no_fill(devices, dtype, strategy, share):
    mesh = reshard_target.cube(devices)
    for problem in reshard_target.problems(mesh, 6, seed=share or 0, dtype=dtype):
        budget = share and problem.tile_bytes // share
        text = exported(problem, strategy=strategy, max_temp_bytes=budget)
        assert not costly_forms(text), problem
        for rows, columns in re.findall(r"dynamic_slice .*-> tensor<(?:\d+x)*(\d+)x(\d+)x", text):
            assert (int(rows) % 16, int(columns) % 128) == (0, 0), problem


def test_the_cpus_lowering_has_all_those_forms():
    problems = reshard_target.problems(reshard_target.cube(8), 4)
    text = "".join(exported(problem, "cpu") for problem in problems)
    assert costly_forms(text) == {"bitcast", "reshape", "fill"}


def test_the_pass_gives_each_platform_its_own_lowering():
    rows, columns = (NamedSharding(grid(), spec) for spec in (P("x"), P(None, "x")))
    x = jax.ShapeDtypeStruct((512, 512), jnp.bfloat16, sharding=rows)
    with redist.enabled(strategy="collectives"):  # XLA would keep so plain a reshard
        traced = jax.jit(lambda x: jax.lax.with_sharding_constraint(-x, columns)).trace(x)
    tpu, cpu = (traced.lower(lowering_platforms=(p,)).as_text() for p in ("tpu", "cpu"))
    assert "stablehlo.all_to_all" in tpu and not costly_forms(tpu)
    assert "bitcast" in costly_forms(cpu)


@pytest.mark.parametrize("kind", ["auto", "explicit"])
def test_a_source_that_no_type_shows_must_be_named(kind):
    rows, columns = (NamedSharding(grid(kind), spec) for spec in (P("x"), P(None, "x")))

    def lowered(**source):
        move = jax.jit(lambda x: redist.redistribute(x, columns, **source), in_shardings=rows)
        x = jax.ShapeDtypeStruct((512, 512), jnp.bfloat16)
        return move.trace(x).lower(lowering_platforms=("tpu",)).as_text()

    assert "stablehlo.all_to_all" in lowered(src=rows)
    with pytest.raises(redist.RedistError, match="a TPU's cannot be asked; pass src="):
        lowered()

"""The two public functions. They load the pass only on a JAX that it knows."""

from __future__ import annotations

import functools
import importlib
import inspect
import re
import warnings
from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import AbstractMesh, get_abstract_mesh

from redist._pass.audit import Figures, Report
from redist.synthesis import Options
from redist.synthesis.options import NAMES
from redist.typesys.errors import RedistError, show

OLDEST, NEWEST = (0, 10), (0, 12)


def jit(fun: Callable[..., Any] | None = None, /, **arguments: Any) -> Any:
    """`jax.jit`, with a synthesized plan for every reshard, written or implied.

    Without a budget, the compiled program never has more traffic than `jax.jit`'s. Put it
    outermost: under another `jit`, `grad` or `vmap` it is `jax.jit`, and that function decides.

    Args:
        fun: the function. Without it, the result is a decorator.
        **arguments: those of `jax.jit`, and the planner's options `strategy`, `max_temp_bytes`
            (for each reshard) and `topology`.

    >>> import redist
    >>> @redist.jit(static_argnames="power")
    ... def f(x, power):
    ...     return x**power
    >>> print(f(3.0, power=2))
    9.0
    """
    options = Options.parse(**{name: arguments.pop(name) for name in NAMES if name in arguments})
    known = list(inspect.signature(jax.jit).parameters)[1:]
    if unknown := [name for name in arguments if name not in known]:
        raise RedistError(
            f"unknown argument {show(unknown[0])}; redist.jit takes {', '.join(NAMES)}, and "
            f"jax.jit's {', '.join(known)}"
        )

    def wrap(fun: Callable[..., Any]) -> Any:
        if not _knows_jax():
            return jax.jit(_callable(fun), **arguments)
        from redist._pass.wrapper import Jitted

        return Jitted(_callable(fun), arguments, options)

    return wrap if fun is None else wrap(fun)


def audit(fun: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Report:
    """List the reshards of a program, and its traffic and temporaries under XLA and under redist.

    The program is compiled, and never run.

    Args:
        fun: a plain function, or one from `jax.jit` or `redist.jit`, whose arguments and options
            then hold.
        *args: its arguments, as arrays or as `jax.ShapeDtypeStruct`s.
        **kwargs: its keyword arguments.

    >>> import redist
    >>> report = redist.audit(lambda x: 2 * x, jax.ShapeDtypeStruct((8,), "float32"))
    >>> report.reshards, report.traffic_bytes
    ((), 0)
    """
    method: Any = fun
    if isinstance(getattr(method, "__func__", None), jax.stages.Wrapped):
        return audit(method.__func__, method.__self__, *args, **kwargs)
    jitted: Any = fun if isinstance(fun, jax.stages.Wrapped) else jax.jit(_callable(fun))
    _check_devices((args, kwargs))
    if not _knows_jax():
        figures = Figures.of(jitted.lower(*args, **kwargs).compile())
        note = f"Everything stays with XLA: the pass does not know JAX {jax.__version__}."
        return Report.of((), (note,), figures, figures)
    from redist._pass.wrapper import program_of

    return program_of(jitted, *args, **kwargs).report()


def _callable(fun: Any) -> Any:
    if not callable(fun):
        raise RedistError(f"fun must be a function, got {show(fun)}")
    return fun


def _check_devices(arguments: Any) -> None:
    for leaf in jax.tree.leaves(arguments):
        mesh = getattr(leaf.sharding, "mesh", None) if type(leaf) is jax.ShapeDtypeStruct else None
        if isinstance(mesh, AbstractMesh) and mesh.size > 1 and get_abstract_mesh().empty:
            raise RedistError(
                f"audit compiles the program, but {show(leaf)} lies on an abstract mesh of "
                f"{mesh.size} devices; give it a jax.sharding.Mesh, of simulated devices if need "
                f"be (JAX_NUM_CPU_DEVICES={mesh.size})"
            )


def _knows_jax() -> bool:
    return _knows(jax.__version__)


@functools.cache
def _knows(version: str) -> bool:
    """Shardy aborts on what it dislikes, so a release that was not tested is not tried."""
    problem = f"it was written for {'.'.join(map(str, OLDEST))} to {'.'.join(map(str, NEWEST))}"
    if OLDEST <= tuple(map(int, re.findall(r"\d+", version)[:2])) <= NEWEST:
        try:
            importlib.import_module("redist._pass.wrapper")
        except (ImportError, AttributeError) as error:
            problem = str(error)
        else:
            return True
    warnings.warn(
        f"redist's pass does not know the internals of JAX {version} ({problem}), so redist.jit "
        "is jax.jit and every reshard stays with XLA",
        RuntimeWarning,
        stacklevel=5,
    )
    return False

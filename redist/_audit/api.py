"""`audit`: compiles a function under the pass, and listens to what the pass does."""

from __future__ import annotations

import linecache
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
from jax.sharding import AbstractMesh, get_abstract_mesh

from redist._audit import capacity, reading
from redist._audit.lowerable import Lowerable
from redist._audit.network import Fabric
from redist._audit.report import Report
from redist._pass.entry.api import checked_function, pass_works
from redist._pass.options import PassOptions
from redist._xla import frames
from redist._xla.figures import Figures
from redist.backends.jax import compat
from redist.typesys.errors import RedistError, show


def audit(fun: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Report:
    """Tell what a program moves, on which lines, and what it holds, under XLA and under redist.

    The program is compiled, and never run.

    Args:
        fun: a plain function, or one from `jax.jit`, `redist.jit`, `nnx.jit` or `eqx.filter_jit`,
            whose arguments and options then hold.
        *args: its arguments, as arrays or as `jax.ShapeDtypeStruct`s.
        **kwargs: its keyword arguments.

    >>> import redist
    >>> report = redist.audit(lambda x: 2 * x, jax.ShapeDtypeStruct((8,), "float32"))
    >>> report.reshards, report.traffic_bytes
    ((), 0)
    """
    call = Lowerable.of(checked_function(fun), args, kwargs)
    linecache.checkcache()  # the user may have edited and reloaded a file
    _check_devices((call.args, call.kwargs))
    if not pass_works(PassOptions.parse()):
        return _without_the_pass(call.compile())
    from redist._audit import outcome
    from redist._pass.entry import switch, wrapper

    setting = switch.Setting(definition=wrapper.definition(call.function))
    has_pass = switch.around() is not None
    if isinstance(jitted := call.jitted, wrapper.Jitted):
        call, setting, has_pass = call._replace(jitted=jitted.plain), jitted.setting, True
    heard: list[Any] = []
    with switch.on(replace(setting, listener=heard.append)):
        compiled = call.compile()
    last = heard[-1]  # tracing may have compiled other programs
    heard.clear()  # JAX's caches keep the listener
    return outcome.report(last, compiled, has_pass)


def _without_the_pass(compiled: Any) -> Report:
    figures = Figures.of(compiled)
    default = jax.devices()[: len(figures.traffic.received)]
    devices = compat.device_order(figures.shardings[0]) if figures.shardings else default
    note = f"Everything stays with XLA: the pass does not know JAX {jax.__version__}."
    fabric = Fabric(devices, figures.meshes)
    report = reading.report((), figures, figures, frames.caller(), {}, fabric)
    return replace(report, notes=(note, *report.notes, *capacity.notes(report, compiled, devices)))


def _check_devices(arguments: Any) -> None:
    for leaf in jax.tree.leaves(arguments):
        mesh = getattr(leaf.sharding, "mesh", None) if type(leaf) is jax.ShapeDtypeStruct else None
        if isinstance(mesh, AbstractMesh) and mesh.size > 1 and get_abstract_mesh().empty:
            raise RedistError(
                f"audit compiles the program, but {show(leaf)} lies on an abstract mesh of "
                f"{mesh.size} devices; give it a jax.sharding.Mesh, of simulated devices if need "
                f"be (JAX_NUM_CPU_DEVICES={mesh.size})"
            )

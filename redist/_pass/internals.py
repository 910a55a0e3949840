"""The private parts of JAX that the pass needs: its lowerings, its compiler and its dispatch."""

from __future__ import annotations

import contextlib
import copy
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax._src import api_util as _api_util
from jax._src import compiler as _compiler
from jax._src import logging_config as _logging_config
from jax._src import pjit as _pjit
from jax._src import tree_util as _tree_util
from jax._src.interpreters import mlir as _mlir
from jax._src.interpreters import pxla as _pxla
from jax._src.lib import _jax
from jax._src.lib import utils as _utils
from jax._src.lib import xla_client as _xla_client
from jax.stages import Compiled, Lowered, Traced

new_context: Callable[[], Any] = _mlir.make_ir_context


def lowering_key(lowered: Lowered) -> object:
    """An object that JAX keeps, and gives again, for as long as it caches this lowering."""
    return lowered._lowering


def lowered_for(lowered: Lowered) -> tuple[tuple[str, ...], int, tuple[Any, ...] | None]:
    """The platforms, the number of devices, and the devices unless the mesh was abstract."""
    lowering: Any = lowered._lowering
    devices = lowering._device_list and tuple(lowering._device_list)
    return tuple(lowering._platforms), lowering.compile_args["num_devices"], devices


def has_symbolic_shapes(lowered: Lowered) -> bool:
    lowering: Any = lowered._lowering
    return bool(lowering.compile_args["shape_poly_state"].uses_dim_vars)


def with_module(lowered: Lowered, module: Any, into: Lowered | None = None) -> Lowered:
    """A lowering like `lowered` whose code is `module`, written to `into` if that is given."""
    other: Any = object.__new__(Lowered) if into is None else into
    for name in Lowered.__slots__:
        setattr(other, name, getattr(lowered, name))
    other._lowering = copy.copy(lowered._lowering)
    other._lowering._hlo, other._lowering._executable = module, None
    return other


def compile_to_text(module: Any, devices: Sequence[Any], **options: Any) -> str:
    """The HLO of a module that no JAX function stands behind."""
    grid = np.array([devices], dtype=object)
    settings = _compiler.get_compile_options(1, len(devices), grid, env_options_overrides=options)
    executable = _compiler.backend_compile_and_load(
        devices[0].client, module, _xla_client.DeviceList(tuple(devices)), settings, []
    )
    return str(executable.hlo_modules()[0].to_string())


@contextlib.contextmanager
def no_xla_warnings() -> Iterator[None]:
    """XLA cannot be asked for its log level, so it is restored from where JAX takes it."""
    given = os.environ.get("TF_CPP_MIN_LOG_LEVEL", "1")
    level = int(given) if given.isdigit() else 0
    level = _logging_config._tf_cpp_map.get(jax.config.jax_logging_level, level)
    _utils.absl_set_min_log_level(3)
    try:
        yield
    finally:
        _utils.absl_set_min_log_level(level)


def source_line(traced: Traced) -> str:
    """Where the traced function is defined."""
    info = traced.jaxpr.jaxpr.debug_info
    return f"{info.func_filename}:{info.func_lineno}" if info.func_filename else info.func_name


def dispatcher(jitted: Any, prepare: Callable[..., Compiled | None]) -> Any:
    """`jitted` with `jit`'s own C++ dispatch, but running the program that `prepare` compiles.

    `prepare` gets the arguments of each call whose signature the dispatcher has not kept. Where it
    returns None, `jitted` runs.
    """
    fun, info = jitted._fun, jitted._jit_info

    def miss(*args: Any, **kwargs: Any) -> tuple[Any, Any, bool]:
        compiled = prepare(*args, **kwargs)
        if compiled is None:
            return jitted(*args, **kwargs), None, False
        inferred, leaves = _pjit._infer_params(fun, info, args, kwargs)
        dynamic_args, dynamic_kwargs = inferred.in_tree.unflatten(leaves)
        try:
            result = compiled(*dynamic_args, **dynamic_kwargs)
        except (
            _api_util.InternalFloatingPointError
        ):  # jax_debug_nans: let JAX find the operation at fault
            return jitted(*args, **kwargs), None, False
        jaxpr, executable = inferred.params["jaxpr"], compiled._executable
        constants = executable.shard_const_args(compiled._params.const_args)
        outputs = inferred.out_tree.flatten_up_to(result)
        fast = _pjit._get_fastpath_data(
            executable, inferred.out_tree, leaves, outputs, jaxpr.effects, (), None, constants
        )
        return result, fast, False

    return _jax.pjit(
        getattr(fun, "__name__", "redist.jit"),
        fun,
        miss,
        info.static_argnums,
        info.static_argnames,
        _pxla.JitGlobalCppCacheKeys(),
        _tree_util.dispatch_registry,
        _pxla.cc_shard_arg,
        _jax.PjitFunctionCache(),  # JAX's shared one would hand out the executables of `jitted`
    )


def clear_dispatcher(dispatch: Any) -> None:
    dispatch._clear_cache()

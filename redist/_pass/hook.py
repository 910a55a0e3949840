"""The pass at the compiler's door, which every jit reaches with its module.

JAX looks a module up in its persistent cache, and compiles it on a miss. The first wrapper marks
the module with the options, which so become part of the key. The second runs the pass on a marked
module, and JAX stores what it returns. So a warm cache spares the whole pass.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from jax.extend.mlir import ir

import redist
from redist._pass import mlir, switch
from redist._pass.mlir import Module

_MARK = "redist.options"
# The parameters that the wrappers rely on. Only the first two keep their places in `lookup`.
_LOOKUP = ("backend", "computation", "executable_devices", "compile_options", "host_callbacks")
_COMPILE = ("backend", "module", "executable_devices", "options", "host_callbacks")


class _Unkept(Exception):
    """Carries an executable past the persistent cache."""


def install() -> None:
    """Wrap JAX's two functions. An `ImportError` or `AttributeError` says what has changed."""
    from jax._src import compiler

    switch.current()  # every compilation is about to depend on this
    lookup, compile = compiler.compile_or_get_cached, compiler.backend_compile_and_load
    for function, names in ((lookup, _LOOKUP), (compile, _COMPILE)):
        if missing := [n for n in names if n not in inspect.signature(function).parameters]:
            raise AttributeError(f"{function.__name__} has no parameter {missing[0]}")
    compiler.compile_or_get_cached = _marking(lookup, compile)
    compiler.backend_compile_and_load = _rewriting(compile)


def compile_plainly(module: Module, devices: Any, options: Any) -> Any:
    """The executable of a module that no JAX function stands behind."""
    from jax._src import compiler

    return compiler.backend_compile_and_load(devices[0].client, module, devices, options, [])


def _marking(lookup: Callable[..., Any], compile: Callable[..., Any]) -> Any:
    @functools.wraps(lookup)
    def marking(backend: Any, computation: Module, *args: Any, **kwargs: Any) -> Any:
        setting = switch.current()
        if setting is None or not (setting.listener or mlir.partitions(computation) > 1):
            return lookup(backend, computation, *args, **kwargs)
        # Hosts that share one executable would wait for this one's, and miss its warnings.
        shared = jax.config.values.get("jax_share_binary_between_hosts")
        if setting.listener or (shared and setting.options.max_temp_bytes is not None):
            given = inspect.signature(lookup).bind(backend, computation, *args, **kwargs).arguments
            return _through_the_pass(compile, *(given[name] for name in _LOOKUP))[0]
        marked = mlir.copy_module(computation)
        key = f"{redist.__version__} {setting.options}"
        marked.operation.attributes[_MARK] = ir.StringAttr.get(key, marked.context)
        try:
            return lookup(backend, marked, *args, **kwargs)
        except _Unkept as unkept:
            return unkept.args[0]

    return marking


def _rewriting(compile: Callable[..., Any]) -> Any:
    @functools.wraps(compile)
    def rewriting(backend: Any, module: Module, *args: Any, **kwargs: Any) -> Any:
        if _MARK not in module.operation.attributes:
            return compile(backend, module, *args, **kwargs)
        del module.operation.attributes[_MARK]
        executable, cacheable = _through_the_pass(compile, backend, module, *args, **kwargs)
        if not cacheable:
            raise _Unkept(executable)
        return executable

    return rewriting


def _through_the_pass(
    compile: Callable[..., Any],
    backend: Any,
    module: Module,
    executable_devices: Any,
    options: Any,
    host_callbacks: Sequence[Any],
    *args: Any,
    **kwargs: Any,
) -> tuple[Any, bool]:
    from redist._pass.program import Program  # loads Z3, which a warm cache need not wait for

    setting = switch.current()
    assert setting is not None
    with switch.off():
        devices, callbacks = executable_devices, list(host_callbacks or ())
        program = Program(module, setting, (backend.platform,), devices, callbacks)
        choice = program.choose(
            lambda m, how: compile(backend, m, devices, how, callbacks, *args, **kwargs), options
        )
    if setting.listener:
        setting.listener(program, choice)
    return choice.executable, program.cacheable


@contextlib.contextmanager
def no_xla_warnings() -> Iterator[None]:
    """XLA cannot be asked for its log level, so it is restored from where JAX takes it."""
    given = os.environ.get("TF_CPP_MIN_LOG_LEVEL", "1")
    levels = {"CRITICAL": 3, "ERROR": 2, "WARNING": 1, "INFO": 0, "DEBUG": 0}
    level = levels.get(jax.config.values["jax_logging_level"], int(given) if given.isdigit() else 0)
    try:
        from jaxlib.utils import absl_set_min_log_level as set_level
    except ImportError:  # XLA is only louder
        yield
        return
    set_level(3)
    try:
        yield
    finally:
        set_level(level)

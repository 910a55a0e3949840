"""The pass at the compiler's door, which every jit reaches with its module.

JAX looks a module up in its persistent cache, and compiles it on a miss. The first wrapper marks
the module with all else that the plans depend on, which so becomes part of the key. The second runs
the pass on a marked module, and JAX stores what it returns. So a warm cache spares the whole pass.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.mlir import ir

from redist._jax import request
from redist._pass.entry import switch
from redist._xla import mlir
from redist._xla.mlir import Module

_MARK = "redist.key"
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


def _marking(lookup: Callable[..., Any], compile: Callable[..., Any]) -> Any:
    @functools.wraps(lookup)
    def marking(backend: Any, computation: Module, *args: Any, **kwargs: Any) -> Any:
        setting = switch.current()
        bounded = setting and "max_memory_bytes" in setting.options.limits
        if setting is None or not (setting.listener or bounded or mlir.partitions(computation) > 1):
            return lookup(backend, computation, *args, **kwargs)
        given = inspect.signature(lookup).bind(backend, computation, *args, **kwargs).arguments
        # Hosts that share one executable would wait for this one's, and miss its warnings.
        shared = jax.config.values.get("jax_share_binary_between_hosts")
        if setting.listener or (shared and setting.options.limits):
            return _through_the_pass(compile, *(given[name] for name in _LOOKUP))[0]
        marked = mlir.copy_module(computation)
        key = request.cache_key(setting.options, list(given["executable_devices"]))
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
    from redist._pass.entry.program import Program  # loads Z3, which a warm cache need not wait for

    setting = switch.current()
    assert setting is not None
    with switch.off():
        devices, callbacks = executable_devices, list(host_callbacks or ())
        program = Program(module, setting, (backend.platform,), devices, callbacks)

        def compiled(module: Module, options: Any) -> Any:
            return compile(backend, module, devices, options, callbacks, *args, **kwargs)

        program.choose(compiled, options)
    if setting.listener:
        setting.listener(program)
    return program.verdict.executable, program.cacheable

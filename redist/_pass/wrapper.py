"""What `redist.jit` returns, and its stages: JAX's own, with the pass between two of them."""

from __future__ import annotations

import functools
import types
import weakref
from typing import Any

import jax
from jax import stages

from redist._pass.program import Program
from redist.backends.jax import compat
from redist.synthesis import Options

# A program lives as long as JAX caches the lowering that it was made from.
_PROGRAMS: weakref.WeakKeyDictionary[object, dict[Options, Program]] = weakref.WeakKeyDictionary()


class Jitted:
    """A jitted function that runs the rewritten program."""

    # Not in `__dict__`, which JAX's transformations copy to the functions that they return.
    __slots__ = ("__dict__", "__weakref__", "_arguments", "_dispatch", "_options", "_plain")

    __wrapped__: Any

    def __init__(self, fun: Any, arguments: dict[str, Any], options: Options) -> None:
        plain: Any = jax.jit(fun, **arguments)
        # A function's attributes carry over, but not the stages of a jitted one.
        vars(self).update(
            a for a in getattr(fun, "__dict__", {}).items() if a[0] not in dir(Jitted)
        )
        functools.update_wrapper(self, fun, updated=())
        self._plain, self._arguments, self._options = plain, arguments, options
        self._dispatch = compat.dispatcher(plain, functools.partial(_prepare, plain, options))

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._dispatch(*args, **kwargs)

    def __get__(self, instance: object, owner: object = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __reduce__(self) -> tuple[Any, ...]:  # for `copy` and cloudpickle, as with `jax.jit`
        return Jitted, (self.__wrapped__, self._arguments, self._options)

    def __repr__(self) -> str:
        return f"<redist.jit of {self.__wrapped__!r}>"

    def trace(self, /, *args: Any, **kwargs: Any) -> Traced:
        return Traced(self._plain.trace(*args, **kwargs), self._options)

    def lower(self, /, *args: Any, **kwargs: Any) -> stages.Lowered:
        return self.trace(*args, **kwargs).lower()

    def eval_shape(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._plain.eval_shape(*args, **kwargs)

    def clear_cache(self) -> None:
        self._plain.clear_cache()
        compat.clear_dispatcher(self._dispatch)

    def _cache_size(self) -> int:  # users' tests ask `jax.jit` this, to catch recompilation
        return compat.dispatcher_size(self._dispatch)


class Traced:
    """A `jax.stages.Traced` that lowers through the pass."""

    def __init__(self, plain: stages.Traced, options: Options) -> None:
        self._plain, self._options = plain, options

    def __getattr__(self, name: str) -> Any:
        return getattr(self._plain, name)

    def __reduce__(self) -> tuple[Any, ...]:  # `copy` would ask an empty one for attributes
        return Traced, (self._plain, self._options)

    def lower(self, **arguments: Any) -> stages.Lowered:
        return Lowered(_program(self._plain, self._options, **arguments))


class Lowered(stages.Lowered):
    """Shows the rewritten module, and compiles to the better of that and the original."""

    def __init__(self, program: Program) -> None:
        compat.with_module(program.original, program.module, into=self)
        self._program = program

    def compile(self, compiler_options: Any = None, **arguments: Any) -> stages.Compiled:
        return self._program.compile(compiler_options, **arguments).compiled


def program_of(jitted: Any, /, *args: Any, **kwargs: Any) -> Program:
    """The program of a function from `jax.jit` or `redist.jit`."""
    if isinstance(jitted, Jitted):
        return _program(jitted._plain.trace(*args, **kwargs), jitted._options)
    return _program(jitted.trace(*args, **kwargs), Options())


def _program(traced: stages.Traced, options: Options, **arguments: Any) -> Program:
    lowered = traced.lower(**arguments)
    programs = _PROGRAMS.setdefault(compat.lowering_key(lowered), {})
    if options not in programs:
        programs[options] = Program(lowered, options, compat.source_line(traced))
    return programs[options]


def _prepare(plain: Any, options: Options, /, *args: Any, **kwargs: Any) -> stages.Compiled | None:
    """What to run for this call, or None where JAX would not compile it as a program of its own."""
    if not compat.is_eager() or compat.jit_is_disabled():
        return None
    return _program(plain.trace(*args, **kwargs), options).compile().compiled

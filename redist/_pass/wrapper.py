"""What `redist.jit` returns, and its stages: JAX's own, each with the pass switched on."""

from __future__ import annotations

import copy
import functools
import inspect
import types
import warnings
from typing import Any

import jax
from jax import stages

from redist._pass import switch
from redist._pass.switch import Setting
from redist.backends.jax import compat


class Jitted:
    """`jax.jit` of a function, called under a setting."""

    # Not in `__dict__`, which JAX's transformations copy to the functions that they return.
    __slots__ = ("__dict__", "__weakref__", "arguments", "plain", "setting")

    __wrapped__: Any

    def __init__(self, fun: Any, arguments: dict[str, Any], setting: Setting) -> None:
        # A function's attributes carry over, but not the stages of a jitted one.
        vars(self).update(
            a for a in getattr(fun, "__dict__", {}).items() if a[0] not in dir(Jitted)
        )
        functools.update_wrapper(self, fun, updated=())
        self.plain: Any = jax.jit(fun, **arguments)
        self.arguments, self.setting = arguments, setting

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if compat.is_eager():
            with switch.on(self.setting):
                return self.plain(*args, **kwargs)
        if compat.is_staging():
            self._check_budget()
        with switch.lasting(self.setting):
            return self.plain(*args, **kwargs)

    def __get__(self, instance: object, owner: object = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __reduce__(self) -> tuple[Any, ...]:  # for `copy` and cloudpickle, as with `jax.jit`
        from redist._pass.api import jit

        again = functools.partial(jit, **self.arguments, **dict(self.setting.given))
        return again, (self.__wrapped__,)

    def __repr__(self) -> str:
        return f"<redist.jit of {self.__wrapped__!r}>"

    def trace(self, /, *args: Any, **kwargs: Any) -> Traced:
        setting = self.setting.within(switch.around())
        with switch.on(setting):
            return Traced(self.plain.trace(*args, **kwargs), setting)

    def lower(self, /, *args: Any, **kwargs: Any) -> stages.Lowered:
        return self.trace(*args, **kwargs).lower()

    def eval_shape(self, /, *args: Any, **kwargs: Any) -> Any:
        with switch.on(self.setting):
            return self.plain.eval_shape(*args, **kwargs)

    def clear_cache(self) -> None:
        self.plain.clear_cache()

    def _cache_size(self) -> int:  # users' tests ask `jax.jit` this, to catch recompilation
        return int(self.plain._cache_size())

    def _check_budget(self) -> None:
        """Inside another program, this function is compiled as that one is."""
        budget, outer = self.setting.options.max_temp_bytes, switch.around()
        kept = outer.options.max_temp_bytes if outer else None
        if budget is not None and (kept is None or kept > budget):
            warnings.warn(
                f"redist.jit: max_temp_bytes={budget} of {self.setting.definition} does not hold "
                "inside another jit or loop; give it to the outermost function, or to "
                "redist.enabled",
                RuntimeWarning,
                stacklevel=3,
            )


class Traced:
    """A `jax.stages.Traced` that lowers through the pass."""

    def __init__(self, plain: stages.Traced, setting: Setting) -> None:
        self._plain, self._setting = plain, setting

    def __getattr__(self, name: str) -> Any:
        return getattr(self._plain, name)

    def __reduce__(self) -> tuple[Any, ...]:  # `copy` would ask an empty one for attributes
        return Traced, (self._plain, self._setting)

    def lower(self, **arguments: Any) -> stages.Lowered:
        with switch.on(self._setting):
            plain = self._plain.lower(**arguments)
        return Lowered(plain, self._setting, arguments.get("lowering_platforms"))


class Lowered(stages.Lowered):
    """Shows the rewritten module, which is made only if it is asked for."""

    def __init__(self, plain: stages.Lowered, setting: Setting, platforms: Any) -> None:
        self._plain, self._setting = plain, setting
        for name in stages.Lowered.__slots__:
            setattr(self, name, getattr(plain, name))
        try:
            lowering: Any = copy.copy(plain._lowering)
            devices = lowering._device_list
        except AttributeError as error:
            warnings.warn(
                f"redist.jit: as_text() and jax.export get the module without the pass, and "
                f"without any max_temp_bytes, as JAX {jax.__version__} has changed ({error})",
                RuntimeWarning,
                stacklevel=4,
            )
            return

        @functools.cache
        def rewritten() -> Any:
            from redist._pass.program import Program

            here = devices[0].client.platform if devices else jax.default_backend()
            return Program(plain.compiler_ir(), setting, tuple(platforms or [here]), devices).module

        lowering.stablehlo = rewritten  # `as_text` and `jax.export` both read this
        self._lowering = lowering

    def compile(self, *args: Any, **kwargs: Any) -> stages.Compiled:
        with switch.on(self._setting):
            return self._plain.compile(*args, **kwargs)


def definition(fun: Any) -> str:
    """Where a function is defined, or else its name."""
    while isinstance(fun := inspect.unwrap(fun), functools.partial):
        fun = fun.func
    if (code := getattr(fun, "__code__", None)) is None:
        return str(getattr(fun, "__name__", type(fun).__name__))
    return f"{code.co_filename}:{code.co_firstlineno}"

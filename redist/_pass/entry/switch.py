"""Whether the pass is on in this thread, and with which options."""

from __future__ import annotations

import contextlib
import hashlib
import math
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import jax
from jax.extend import source_info_util

from redist._pass.options import PassOptions
from redist.backends.jax import compat


@dataclass(frozen=True)
class Setting:
    """JAX keys its caches by this, so a program compiled under one is never run under another.

    Attributes:
        given: the options that the user named. The others come from the setting around this one.
        listener: gets each `Program` once it is compiled, past any cache.
        definition: the line of the function, for a reshard that has none of its own.
    """

    given: tuple[tuple[str, Any], ...] = ()
    listener: Callable[..., None] | None = None
    definition: str | None = field(default=None, compare=False)

    @classmethod
    def parse(cls, given: dict[str, Any], definition: str | None = None) -> Setting:
        options = PassOptions.parse(**given)
        return cls(tuple((name, options[name]) for name in sorted(given)), None, definition)

    @property
    def options(self) -> PassOptions:
        return PassOptions.parse(**dict(self.given))

    def within(self, outer: Setting | None) -> Setting:
        if outer is None or not outer.given:
            return self
        return replace(self, given=tuple(sorted((dict(outer.given) | dict(self.given)).items())))


# A new context changes the key of every program, so there is one, made before any is traced.
_CONTEXT: Any = jax.make_user_context(None)
_SCOPES: dict[str, Setting] = {}


def around() -> Setting | None:
    """The setting of the innermost `on`."""
    setting: Setting | None = _CONTEXT.value
    return setting


def on(setting: Setting) -> contextlib.AbstractContextManager[None]:
    context: contextlib.AbstractContextManager[None] = _CONTEXT(setting.within(_CONTEXT.value))
    return context


def off() -> contextlib.AbstractContextManager[None]:
    """For the pass itself, which lowers its plans with `jax.jit`."""
    context: contextlib.AbstractContextManager[None] = _CONTEXT(None)
    return context


def for_calls(setting: Setting, who: str, depth: int) -> contextlib.AbstractContextManager[None]:
    """`on`, under whatever transformation is under way. The user's line is `depth` frames up."""
    if compat.is_eager():
        return on(setting)
    own, outer = setting.options.limits, (around() or Setting()).options.limits
    # What is staged becomes a part of another program, and is compiled as that one is.
    for name, limit in own.items() if compat.is_staging() else ():
        if outer.get(name, math.inf) > limit:
            of = f" of {setting.definition}" if setting.definition else ""
            warnings.warn(
                f"{who}: {name}={limit}{of} does not hold inside another jit or loop; give it to "
                "the outermost function, or to a redist.enabled around that",
                RuntimeWarning,
                stacklevel=depth + 2,
            )
    return lasting(setting)


@contextlib.contextmanager
def lasting(setting: Setting) -> Iterator[None]:
    """`on`, also for what JAX derives from this call and compiles later, as a backward pass.

    By then the context has ended, but JAX restores the call's name scopes.
    """
    setting = setting.within(around())
    scope = f"redist.{hashlib.sha256(repr(setting.given).encode()).hexdigest()[:8]}"
    _SCOPES[scope] = Setting(setting.given)
    with _CONTEXT(setting), jax.named_scope(scope):
        yield


def current() -> Setting | None:
    """The setting for a program that is being compiled."""
    scopes = reversed(source_info_util.current_name_stack().stack)
    derived = next((_SCOPES[scope.name] for scope in scopes if scope.name in _SCOPES), None)
    if derived is None:
        return around()
    return replace(around() or derived, given=derived.within(around()).given)

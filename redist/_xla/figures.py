"""The figures of a compiled program: its traffic and its temporaries."""

from __future__ import annotations

import contextlib
import functools
from dataclasses import dataclass, replace
from typing import Any

import jax
from jax.errors import JaxRuntimeError

from redist._xla import arithmetic, counters, hlo, hlo_loops


@dataclass(frozen=True, eq=False)
class Figures:
    """A back end may show no text, and report no memory.

    `memory_bytes` is all that a device holds: arguments, results and temporaries, each byte once.
    `shardings` are the named ones of its arguments and results, if JAX has wrapped it.
    """

    text: str | None
    temp_bytes: int | None
    memory_bytes: int | None
    shardings: tuple[jax.NamedSharding, ...] = ()

    @classmethod
    def of(cls, compiled: Any) -> Figures:
        shardings = jax.tree.leaves(compiled.input_shardings)
        with contextlib.suppress(ValueError):  # JAX cannot list them if a Ref is written to
            shardings += jax.tree.leaves(compiled.output_shardings)
        figures = cls._with(compiled.as_text(), compiled.memory_analysis())
        named = tuple(s for s in shardings if isinstance(s, jax.NamedSharding))
        return replace(figures, shardings=named)

    @classmethod
    def of_executable(cls, executable: Any) -> Figures:
        """Of one that JAX has not wrapped."""
        text = memory = None
        with contextlib.suppress(JaxRuntimeError):
            text = "\n\n".join(module.to_string() for module in executable.hlo_modules())
        with contextlib.suppress(JaxRuntimeError):
            memory = executable.get_compiled_memory_stats()
        return cls._with(text, memory)

    @classmethod
    def _with(cls, text: str | None, memory: Any) -> Figures:
        if memory is None:
            return cls(text, None, None)
        ends = memory.argument_size_in_bytes + memory.output_size_in_bytes
        temp_bytes = memory.temp_size_in_bytes
        return cls(text, temp_bytes, ends - memory.alias_size_in_bytes + temp_bytes)

    @property
    def meshes(self) -> list[dict[str, int]]:
        named = dict.fromkeys(s.mesh for s in self.shardings)
        return [{str(axis): size for axis, size in mesh.shape.items()} for mesh in named]

    @property
    def traffic_bytes(self) -> int:
        return max(self.traffic.received)

    @functools.cached_property
    def long_run_bytes(self) -> int:
        """The traffic if every loop of unknown trips ran `counters.LONG` times."""

        def in_the_long_run(each: hlo.HloCollective) -> list[int]:
            trips = counters.LONG ** sum(map(hlo_loops.is_open_ended, each.path))
            return [trips * n for n in each.received]

        return int(self.traffic.total(in_the_long_run).max())

    @functools.cached_property
    def flops(self) -> int:
        return arithmetic.flops(self.text) if self.text else 0

    @property
    def doubts(self) -> tuple[str, ...]:
        silent = self.temp_bytes is None
        return self.traffic.doubts + ("this back end reports no temporaries",) * silent

    @functools.cached_property
    def traffic(self) -> hlo.Traffic:
        if self.text:
            return hlo.read(self.text)
        return hlo.Traffic(
            (0,), [], ("this back end shows no compiled code, so traffic counts as 0",)
        )

"""A request to move one array between two of JAX's shardings, and its plan."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import jax
import numpy as np
from jax.core import ShapedArray
from jax.sharding import NamedSharding

from redist._jax import planners, shardings, targets
from redist.backends.jax import compat, cpu_direct, host_offload, store
from redist.backends.jax.compilers import cpu
from redist.backends.jax.halos import HaloMove
from redist.synthesis import Options, fitting, synthesize
from redist.typesys import (
    Layout,
    Mesh,
    Plan,
    RedistError,
    bounds,
    dtypes,
    interop,
    memory,
)
from redist.typesys.chunks import Buffers, Schedule
from redist.typesys.dtypes import DType
from redist.typesys.errors import OverBudget, show
from redist.typesys.ghosts import Halos


@dataclass(frozen=True, repr=False)
class Request:
    """What is asked for one array; also the primitive's parameter.

    Attributes:
        plan: the plan to run, if it is settled. It has been checked against `src` and `dst`.
        unknown: the side that only the compiler or the actual array can tell. Its sharding here is
            the part that types show.
        ties: for each dimension of the operand `like`, the dimension that it stands for.
        batch: dimensions from `vmap` that stay split as they are, as far as `dst` allows.
        dtype: the result's, if that is not the source's or is to lose its weak type.
        halos: the ghost cells around the tiles of `src` and `dst`, if there are any.
    """

    src: NamedSharding
    dst: NamedSharding
    options: Options
    plan: Plan | None = None
    unknown: Literal["src", "dst"] | None = None
    ties: tuple[int, ...] = ()
    batch: tuple[int, ...] = ()
    dtype: DType | None = None
    halos: Halos | None = None

    def result(self, aval: ShapedArray) -> ShapedArray:
        if self.halos:
            src, dst = shardings.layouts(self.src, self.dst, aval.shape)
            shape = self.halos.dst.added(self.halos.src.added(aval.shape, src, -1), dst)
            aval = compat.array_type(ShapedArray(shape, aval.dtype, aval.weak_type), self.dst)
        return aval if self.dtype is None else aval.update(dtype=self.dtype, weak_type=False)

    def sent(self, aval: ShapedArray) -> ShapedArray:
        """The type on the way: the narrower, but sums are made first and addends last."""
        if self.dtype is None or self.src.spec.unreduced:
            return aval
        widens = dtypes.bits(self.dtype) > dtypes.bits(aval.dtype)
        return aval if widens and not self.dst.spec.unreduced else self.result(aval)

    def converts(self, aval: ShapedArray) -> bool:
        return self.dtype is not None and self.dtype != aval.dtype

    def converted_bytes(self, aval: ShapedArray) -> int:
        """The temporary that it takes to convert a tile as a whole."""
        if not self.converts(aval):
            return 0
        sent = self.sent(aval).dtype
        src, dst = shardings.layouts(self.src, self.dst, aval.shape)
        elements = (dst if sent == aval.dtype else src).tile_size
        return int(elements * sent.itemsize)

    def converts_by_chunk(self, aval: ShapedArray) -> bool:
        return self.converts(aval) and self.budget is not None and not self.direct

    @property
    def host_kind(self) -> str | None:
        """The kind of host memory that either side is in."""
        sides = filter(host_offload.in_host_memory, (self.src, self.dst))
        return next((side.memory_kind for side in sides), None)

    @property
    def has_sums(self) -> bool:
        """Whether either side is unreduced, if only over axes of size 1, which layouts ignore."""
        return bool(self.src.spec.unreduced or self.dst.spec.unreduced)

    @property
    def direct(self) -> bool:
        return self.plan.schedule.host_copy if self.plan else self.options.direct

    @property
    def in_place(self) -> bool:
        return self.plan.schedule.in_place if self.plan else self.options.in_place

    def check_direct(
        self, aval: ShapedArray, platform: str, devices: Sequence[Any] | None, exporting: bool
    ) -> None:
        if self.direct:
            cpu_direct.check_devices(platform, devices, exporting)
            cpu_direct.check_elements(self.sent(aval).dtype, self.has_sums)
            least = self.converted_bytes(aval) + memory.host_copy_bytes(self.src.mesh.size)
            if self.converts(aval) and self.budget is not None and self.budget < least:
                raise OverBudget(
                    self.budget, 'strategy="direct", which converts whole tiles', least
                )

    @property
    def platform(self) -> str:
        """That of the source's devices, which must be known."""
        return str(compat.device_order(self.src)[0].platform)

    @property
    def budget(self) -> int | None:
        """What the temporaries may take. A plan in chunks has said so itself."""
        if self.options.max_temp_bytes is None and self.plan and self.plan.schedule.chunk:
            return self.plan.temp_bytes
        return self.options.max_temp_bytes

    def within(self, budget: int | None) -> Request:
        """The same with another budget."""
        return replace(self, options=replace(self.options, max_temp_bytes=budget))

    def in_one_program(self) -> Request:
        """With both sides on the devices that either names. One program has one device order."""
        src, dst = shardings.devices(self.src.mesh), shardings.devices(self.dst.mesh)
        if self.src.mesh.size != self.dst.mesh.size or (src and dst and src != dst):
            there, here = (interop.mesh_from_jax(side.mesh) for side in (self.src, self.dst))
            raise RedistError(
                f"x lies on the mesh {there} and dst on {here}, but inside jit JAX allows only one "
                "list of devices, in one order; call redistribute outside jit, or if you meant one "
                "mesh, give a Layout its order with Layout.from_jax"
            )
        if not (order := src or dst):
            return self
        sides = (
            shardings.on_mesh(s, shardings.on_devices(s.mesh, order)) for s in (self.src, self.dst)
        )
        return replace(self, src=next(sides), dst=next(sides))

    def plan_for(self, aval: ShapedArray, platform: str) -> Plan:
        """The plan, once both sides are known, priced for `platform` and the devices' hosts."""
        if self.in_place:
            return self._plan(aval, platform)
        if self.converts_by_chunk(aval):
            buffers = self.converting(aval, memory.compiled_for(platform))
            return self.fitted_plan(aval, platform, buffers, "as it converts")
        plan = self._plan(aval, platform)
        if self.plan and platform != "cpu" and not self.options.max_temp_bytes:
            return plan.fitted(memory.ACCELERATOR, plan.temp_bytes)  # it may be cut for a CPU
        return plan

    def halo_move(
        self, aval: ShapedArray, platform: str, spare: int = 0, branch: bool = False
    ) -> HaloMove:
        """The same for halos, within what `spare` bytes leave of the budget."""
        assert self.halos
        src, _ = shardings.layouts(self.src, self.dst, aval.shape)
        inner = ShapedArray(self.halos.src.added(aval.shape, src, -1), aval.dtype)
        free = replace(self.options, strategy="exchange", max_temp_bytes=None)
        plan = replace(self, halos=None, options=free)._plan(inner, platform)
        plan = replace(plan, schedule=plan.schedule._replace(recast=False))  # a spare is its own
        spare += HaloMove(plan, self.halos).temp_bytes(platform)
        path, own = "with ghost cells", memory.compiled_for(platform)
        if not plan.steps and self.budget is not None and self.budget < spare:
            raise OverBudget(self.budget, f"{plan.src} {path}", spare)
        buffers = own._replace(temp_bytes=lambda *run: own.temp_bytes(*run) + spare)
        plan = fitting.fitted(plan, buffers, self.budget, path)
        plan = fitting.in_a_program(plan, buffers, self.budget, branch=branch)
        return HaloMove(plan, self.halos)

    def program_plan(self, aval: ShapedArray, platform: str) -> tuple[Plan, Buffers]:
        """The plan that one program runs, and the buffers that it holds."""
        if self.in_place:
            return self.plan_for(aval, platform), memory.ANYWHERE
        if not (self.host_kind and host_offload.has_device_memory(platform)):
            buffers = self.converting(aval, memory.compiled_for(platform))
            return self.plan_for(aval, platform), buffers
        buffers = self.converting(aval, memory.HOST_OFFLOAD)
        return self.fitted_plan(aval, platform, buffers, "through device memory"), buffers

    def converting(self, aval: ShapedArray, buffers: Buffers) -> Buffers:
        types = aval.dtype, self.result(aval).dtype
        return memory.converting(buffers, *types) if self.converts(aval) else buffers

    def _plan(self, aval: ShapedArray, platform: str) -> Plan:
        if self.plan is not None:
            return self.plan
        src, dst = shardings.layouts(self.src, self.dst, aval.shape)
        ends = (shardings.devices(shardings.one_group(s.mesh)) for s in (self.src, self.dst))
        return plan_on(src, dst, np.dtype(self.sent(aval).dtype), self.options, platform, *ends)

    def fitted_plan(self, aval: ShapedArray, platform: str, buffers: Buffers, path: str) -> Plan:
        """The plan for a `path` that holds other `buffers` than the planner allows for."""
        plan = self.plan or replace(self.within(None)._plan(aval, platform), schedule=Schedule())
        if self.host_kind and self.converts(aval) and not plan.steps:  # only steps have chunks
            plan = plan.as_exchange()
        # Shares of replicas may be uneven, and so have no chunks where an exchange has.
        leaves = not (self.plan or plan.src.mesh.same_devices(plan.dst.mesh))
        return fitting.fitted(plan, buffers, self.budget, path, or_exchange=leaves)

    def tile_bytes(self, aval: ShapedArray) -> tuple[int, int]:
        """The sizes of the source's tile and the target's, where both are even."""
        ends = (self.src, aval), (self.dst, self.result(aval))
        src, dst = (math.prod(side.shard_shape(a.shape)) * a.dtype.itemsize for side, a in ends)
        return src, dst

    def __repr__(self) -> str:
        src, dst = (
            "?" if self.unknown == name else getattr(self, name).spec for name in ("src", "dst")
        )
        return f"{src}->{dst}" + ("" if self.dtype is None else f" as {self.dtype}")


def plan_on(
    src: Layout,
    dst: Layout,
    dtype: Any,
    options: Options,
    platform: str,
    devices: Sequence[Any] | None,
    receivers: Sequence[Any] | None = None,
) -> Plan:
    options = options_on(options, src.mesh, platform, devices, receivers)
    widens = options.in_place and platform == "cpu" and cpu.widens_to_write(dtype)
    plan = (_beside_widened_tiles if widens else synthesize)(src, dst, dtype, options)
    return planners.adopted(plan, options) if planners.shared(devices) else plan


def _beside_widened_tiles(src: Layout, dst: Layout, dtype: Any, options: Options) -> Plan:
    """A plan in place, within what the CPU compiler's wider copies leave of the budget."""
    budget, widened = options.max_temp_bytes, src.tile_size * dtype.itemsize
    widened *= 1 + (dtypes.bits(dtype) < 8)
    left = replace(options, max_temp_bytes=budget and max(budget - widened, 0))
    try:
        return synthesize(src, dst, dtype, left)
    except OverBudget as error:
        raise OverBudget(budget or 0, error.task, error.least + widened) from None


def shares(needs: Sequence[tuple[int, int]], budget: int) -> list[int]:
    """Of a budget that covers the least that each of some moves needs, besides what is ample.

    Each gets its least. Small ones then go first, and leave what they cannot use.
    """
    found = [least for least, _ in needs]
    left = budget - sum(found)
    for done, i in enumerate(sorted(range(len(needs)), key=lambda i: needs[i][1])):
        more = min(left // (len(needs) - done), needs[i][1])
        found[i], left = found[i] + more, left - more
    return found


def cache_key(asked: object, devices: Sequence[Any] | None) -> str:
    """All that plans depend on besides a module, where they are made as it is compiled.

    JAX's cache on disk knows a program by its module, so this has to be written there.
    """
    if planners.shared(devices):
        planners.join(jax.config.values["jax_compilation_cache_dir"] is not None)
    places = [(host(device), getattr(device, "coords", None)) for device in devices or ()]
    return store.digest((planners.versions(), asked, places))


def options_on(
    options: Options,
    mesh: Mesh,
    platform: str,
    devices: Sequence[Any] | None,
    receivers: Sequence[Any] | None = None,
) -> Options:
    """`options` with the default topology of `mesh`, whose `devices` may be unknown."""
    preset = platform if platform in ("cpu", "tpu") else "gpu"
    if not devices:
        return options.on(preset, mesh)
    coords = [device.coords for device in devices] if devices[0].platform == "tpu" else []
    beyond = list(map(host, receivers)) if receivers and {*receivers} != {*devices} else []
    return options.on(preset, mesh, list(map(host, devices)), coords, beyond)


def host(device: Any) -> int:
    """A number shared by the devices that fast links join: a partition, or else a process."""
    if device.platform == "cpu":
        return int(device.process_index)
    if device.platform == "gpu" and device in targets.HOSTS:
        return targets.HOSTS[device]
    older = getattr(device, "slice_index", 0 if device.platform == "tpu" else device.process_index)
    return int(getattr(device, "partition_index", older))


def check_side(plan: Plan, name: str, sharding: NamedSharding, aval: ShapedArray) -> None:
    """Refuse a plan for another dtype, or whose `src` or `dst` is not `sharding`."""
    if plan.dtype != aval.dtype:
        raise RedistError(
            f"plan is for {plan.dtype}, but x is {aval.dtype} on the way; make one with "
            f"dtype='{aval.dtype}'"
        )
    planned, actual = getattr(plan, name), Layout.from_jax(sharding, aval.shape)
    if shardings.devices(sharding.mesh) is None and actual.mesh.size == planned.mesh.size:
        mesh = Mesh(actual.mesh.shape, planned.mesh.order)
        actual = Layout(mesh, aval.shape, sharding.spec)
    if planned.mesh.order != actual.mesh.order or not bounds.same_tiles(planned, actual):
        raise RedistError(
            f"plan = {show(plan)} has {name} {planned} on {planned.mesh}, but here {name} is "
            f"{actual} on {actual.mesh}; make a plan for these layouts, as Layout.from_jax gives "
            "them, or leave it out"
        )

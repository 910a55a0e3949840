"""Everything that depends on JAX's version or on its private names.

Written against JAX 0.10.2 to 0.12.2. No other module imports from `jax._src` or reads an
attribute of JAX's that starts with an underscore.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from jax._src import array as _array
from jax._src import config as _config
from jax._src import core as _core
from jax._src import dtypes as _dtypes
from jax._src import mesh as _mesh
from jax._src import sharding_impls as _sharding_impls
from jax._src import xla_bridge as _xla_bridge
from jax.core import ShapedArray
from jax.interpreters import mlir
from jax.sharding import Mesh, NamedSharding, PartitionSpec, Sharding
from jaxlib import xla_client as _xla_client
from numpy.typing import NDArray

# Importing `jax.extend` adds to the key of jit's cache. redist may be loading in the middle of a
# trace, which would then be compiled twice.
if TYPE_CHECKING:
    from jax.extend.core import Primitive as Primitive
else:
    Primitive = type(jax.lax.add_p)

# From 0.11 on, an unreduced array wraps a plain one that has a leading dimension for each
# unreduced axis. Before, it is a plain array whose replicas differ.
_UnreducedArray: Any = getattr(_array, "UnreducedArray", None)


# Before, XLA's CPU compiler widened bfloat16 to write a box of it, as it still does float8.
CPU_WRITES_BFLOAT16 = jax.__version_info__ >= (0, 12, 2)


# The state of tracing.

is_eager: Callable[[], bool] = _core.trace_state_clean


def is_staging() -> bool:
    """Whether operations are being recorded for a compiler, as under `jit` or `scan`."""
    return bool(_core.unsafe_am_i_under_a_jit())


context_mesh: Callable[[], Mesh] = _mesh.get_concrete_mesh


@contextlib.contextmanager
def no_context() -> Iterator[None]:
    """Leave the caller's mesh, under which `jit` refuses arrays on any other devices.

    Leave its debugging modes too: a move is always compiled, and makes no NaN of its own.
    """
    with (
        jax.core.eval_context(),
        jax.set_mesh(None),
        jax.disable_jit(False),
        jax.debug_nans(False),
        jax.debug_infs(False),
    ):
        yield


@functools.lru_cache(maxsize=256)
def device_witness(mesh: Mesh, memory_kind: str | None) -> Any:
    """A jaxpr that, as a primitive's parameter, tells `jit` which devices the primitive is on.

    `jit` learns its devices and memory kinds from a few built-in primitives only, but it looks
    for those in every parameter that is a jaxpr. It then also refuses arguments that lie
    elsewhere, which would otherwise be relabelled in silence.
    """
    sharding = NamedSharding(mesh, PartitionSpec(), memory_kind=memory_kind)

    def dst_of_redistribute(x: Any) -> Any:  # its name shows in that refusal
        return jax.device_put(x, sharding)

    with no_context():
        return jax.make_jaxpr(dst_of_redistribute)(False).jaxpr


def hide_parameter(primitive: Primitive, name: str) -> None:
    """Leave a parameter out of printed jaxprs."""

    def rule(eqn: Any, *context: Any) -> Any:
        shown = {key: value for key, value in eqn.params.items() if key != name}
        return _core._pp_eqn(eqn.replace(params=shown), *context)

    _core.pp_eqn_rules[primitive] = rule


def announce_plugin(name: str) -> None:
    """Tell a plugin that was registered after JAX's start of `custom_partitioning`."""
    for callback in _xla_bridge._plugin_callbacks:
        callback(c_api=_xla_bridge._backend_factories[name].c_api)


# Lowering.


def with_devices(ctx: Any, mesh: Mesh) -> Any:
    """A lowering context in which `custom_partitioning` finds the devices that it insists on.

    The usual way, `prim_requires_devices_during_lowering`, would bar every program that holds the
    primitive from abstract meshes and from mixing mesh shapes.
    """
    axes = _sharding_impls.ShardingContext(mesh.size, tuple(mesh.devices.flat), mesh.abstract_mesh)
    return ctx.replace(module_context=ctx.module_context.replace(axis_context=axes))


def hlo_sharding(sharding: Sharding, rank: int) -> Any:
    return sharding._to_xla_hlo_sharding(rank)


def device_order(sharding: Sharding) -> tuple[Any, ...]:
    return tuple(sharding._device_assignment)


def register_lowering(primitive: Primitive, rule: Callable[..., Any]) -> None:
    """Lower `primitive` by `rule(platform, ctx, *operands, **params)`, unreduced types and all."""

    def register(primitive: Primitive, rule: Callable[..., Any]) -> None:
        mlir.register_lowering(primitive, functools.partial(rule, "gpu"))
        for platform in ("cpu", "tpu"):
            mlir.register_lowering(primitive, functools.partial(rule, platform), platform)

    register(primitive, rule)
    if _UnreducedArray is None:
        return

    # JAX unwraps unreduced arrays before it lowers anything, so a twin takes the plain arrays.
    twin = Primitive(primitive.name)

    def result(avals: Sequence[Any], params: dict[str, Any]) -> Any:
        return primitive.abstract_eval(*avals, **params)[0]

    def to_lojax(*operands: Any, **params: Any) -> Any:
        if not is_staging():
            return primitive.impl(*operands, **params)
        avals = tuple(map(jax.typeof, operands))
        plain = twin.bind(*map(_plain, operands), avals=avals, **params)
        return result(avals, params).raise_val(plain)

    def twin_rule(platform: str, ctx: Any, *operands: Any, avals: Any, **params: Any) -> Any:
        return rule(platform, ctx.replace(avals_in=avals), *operands, **params)

    twin.def_abstract_eval(lambda *_, avals, **params: result(avals, params).lo_ty()[0])
    register(twin, twin_rule)
    vars(primitive).update(
        is_high=lambda *avals, **params: any(a.is_high for a in (*avals, result(avals, params))),
        to_lojax=to_lojax,
    )


def lower_fun(fun: Callable[..., Any], ctx: Any, avals: Sequence[Any], operands: Any) -> Any:
    """Lower `fun` with its operands taken to be of the types `avals`."""

    def on_plain(*values: Any) -> Any:
        return _plain(fun(*(a.raise_val(v) for a, v in zip(avals, values, strict=True))))

    ctx = ctx.replace(avals_in=tuple(aval.lo_ty()[0] for aval in avals))
    # JAX 0.10 would lower a `shard_map` on an abstract mesh with the axes of the caller's.
    with jax.core.eval_context(), jax.set_mesh(None) if is_eager() else contextlib.nullcontext():
        return mlir.lower_fun(on_plain, multiple_results=False)(ctx, *operands)


def is_sum(spec: PartitionSpec) -> bool:
    """Whether any unreduced axes hold addends. From 0.11 on, they may hold maxima or minima."""
    kind = getattr(spec, "unreduced_kind", None)
    return kind is None or kind.name == "sum"


# Arrays and their buffers.


def data(x: jax.Array) -> jax.Array:
    """The array itself, or for PRNG keys the integers that they are made of."""
    return jax.random.key_data(x) if isinstance(x.dtype, _dtypes.ExtendedDType) else x


def buffers(x: jax.Array) -> list[Any]:
    """This process's tiles of `x`, in the order of its devices, with no copy."""
    return list(_plain(x)._arrays)


def assemble(like: ShapedArray, sharding: Sharding, tiles: Sequence[Any]) -> Any:
    """The array made of `tiles`, with no copy. Unlike JAX's own function, it keeps a weak type."""
    aval: Any = array_type(like, sharding)
    if _UnreducedArray is None or not aval.is_high:
        return _array.ArrayImpl(aval, sharding, list(tiles), committed=True)
    [plain] = aval.lo_ty()
    assert isinstance(sharding, NamedSharding)
    stacked = sharding.update(spec=plain.sharding.spec)
    return aval.raise_val(_array.ArrayImpl(plain, stacked, list(tiles), committed=True))


def relabel(x: jax.Array, like: ShapedArray, sharding: Sharding) -> Any:
    """The buffers of `x` that are on the devices of `sharding`, as an array laid out by it."""
    return assemble(like, sharding, [t for t in buffers(x) if t.device in sharding.device_set])


def addresses(x: jax.Array) -> set[object]:
    """What an array has in common with any other that shares a buffer with it."""
    return (
        {id(x)}
        if x.is_deleted()
        else {id(x), *(t.unsafe_buffer_pointer() for t in buffers(data(x)))}
    )


def array_type(like: ShapedArray, sharding: Sharding) -> Any:
    """The type of an array with the shape and elements of `like`, laid out by `sharding`."""
    bare = ShapedArray(like.shape, like.dtype, weak_type=like.weak_type)
    return _core.update_aval_with_sharding(bare, sharding)


def host_views(x: Any) -> list[NDArray[Any]]:
    """The tiles of an array on CPU devices, as NumPy views of their buffers."""
    return [tile._single_device_array_to_np_array_did_copy()[0] for tile in x._arrays]


def from_host(
    aval: ShapedArray, sharding: Sharding, tiles: list[NDArray[np.generic]], devices: list[Any]
) -> Any:
    """The array made of NumPy tiles, at a fraction of the cost of `jax.device_put`."""
    with _config.explicit_device_put_scope():
        return _xla_client.batched_device_put(aval, sharding, tiles, devices, True)


def _plain(x: Any) -> Any:
    return x._lo_val if type(x) is _UnreducedArray else x

"""Everything that depends on JAX's version or on its private names, outside the compiler pass.

Written against JAX 0.10.2 to 0.12.2. A private name is looked up where it is first used, so a JAX
that lacks one loses only the feature that needs it.
"""

from __future__ import annotations

import contextlib
import functools
import pkgutil
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from jax.core import ShapedArray, Tracer
from jax.interpreters import mlir
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec, Sharding
from numpy.typing import NDArray

from redist.typesys import RedistError

# Importing `jax.extend` adds to the key of jit's cache. redist may be loading in the middle of a
# trace, which would then be compiled twice.
if TYPE_CHECKING:
    from jax.extend.core import Primitive as Primitive
else:
    Primitive = type(jax.lax.add_p)

# Before, XLA's CPU compiler widened bfloat16 to write a box of it, as it still does float8.
CPU_WRITES_BFLOAT16 = jax.__version_info__ >= (0, 12, 2)
# Before, XLA gathered an array to constrain its device layout, and jit then dropped that layout.
KEEPS_LAYOUT_CONSTRAINTS = jax.__version_info__ >= (0, 12)


# JAX's private names.

_UNDER_JIT = "jax._src.core.unsafe_am_i_under_a_jit"
_CONCRETE_MESH = "jax._src.mesh.get_concrete_mesh"
_BATCHED_PUT = "jax._src.interpreters.pxla.batched_device_put"
_TO_NUMPY = "_single_device_array_to_np_array_did_copy"  # a method of arrays
_PLUGIN_CALLBACKS = "jax._src.xla_bridge._plugin_callbacks"
_BACKEND_FACTORIES = "jax._src.xla_bridge._backend_factories"
_DISTRIBUTED = "jax._src.distributed.global_state"
_CALLBACK_TARGET = "xla_buffer_python_cpu_callback"  # the custom call of `buffer_callback`


@functools.cache
def _find(name: str, owner: Any = None) -> Any:
    """The object with this dotted name, or this attribute of `owner`; None if JAX has none."""
    try:
        return getattr(owner, name) if owner else pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        return None


def _need(name: str, feature: str) -> Any:
    if (found := _find(name)) is None:
        raise RedistError(
            f"{feature} needs {name}, a private name that JAX {jax.__version__} does not have; "
            "install a newer redist, or a JAX from 0.10.2 to 0.12.2"
        )
    return found


def key_value_store() -> Any:
    """That of `jax.distributed`, which must have been initialized."""
    return _need(_DISTRIBUTED, "a move between processes").client


# The state of tracing.


def is_eager() -> bool:
    """Whether no transformation is under way, which is when JAX gives out its mesh."""
    try:
        jax.sharding.get_mesh()
    except ValueError:
        return False
    return True


def is_staging() -> bool:
    """Whether operations are being recorded for a compiler, as under `jit` or `scan`."""
    if under_jit := _find(_UNDER_JIT):
        return bool(under_jit())
    return isinstance(jax.lax.iota(np.int32, 0), Tracer)  # which leaves a dead equation behind


def context_mesh() -> Mesh:
    """The mesh of `jax.set_mesh`, with its devices."""
    try:
        return jax.sharding.get_mesh()
    except ValueError:
        with contextlib.suppress(ValueError), jax.core.eval_context():
            return jax.sharding.get_mesh()
    mesh: Mesh = _need(_CONCRETE_MESH, "redistribute in a shard_map or a vmap with an axis_name")()
    return mesh


def no_context() -> contextlib.AbstractContextManager[None]:
    """Leave the caller's mesh, under which `jit` refuses arrays on any other devices.

    Leave its debugging modes too: a move is always compiled, and makes no NaN of its own.
    """
    config: Any = jax.config
    debugging = config.jax_disable_jit or config.jax_debug_nans or config.jax_debug_infs
    return _no_state() if debugging or not is_eager() else jax.set_mesh(None)


@contextlib.contextmanager
def _no_state() -> Iterator[None]:
    """The same from any state. It would add a tenth to the time of a small move."""
    with (
        jax.core.eval_context(),
        # Where an axis has a name, as `vmap` may give it, JAX lets go of the abstract mesh only.
        jax.set_mesh(None) if is_eager() else jax.sharding.use_abstract_mesh(AbstractMesh((), ())),
        jax.disable_jit(False),
        jax.debug_nans(False),
        jax.debug_infs(False),
    ):
        yield


class _Witness(tuple[Any]):
    """JAX finds a jaxpr in any tuple, but prints it in full only in a plain one."""

    def __repr__(self) -> str:
        return "..."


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
        return _Witness([jax.make_jaxpr(dst_of_redistribute)(False).jaxpr])


def announce_plugin(name: str) -> None:
    """Tell a plugin that was registered after JAX's start of `custom_partitioning`."""
    feature = "target_devices for a GPU, once JAX has started without its CUDA plugin,"
    callbacks, factories = _need(_PLUGIN_CALLBACKS, feature), _need(_BACKEND_FACTORIES, feature)
    for callback in callbacks:
        callback(c_api=factories[name].c_api)


# Lowering.


def with_devices(ctx: Any, mesh: Mesh) -> Any:
    """A lowering context in which `custom_partitioning` finds the devices that it insists on.

    The usual way, `prim_requires_devices_during_lowering`, would bar every program that holds the
    primitive from abstract meshes and from mixing mesh shapes.
    """
    axes = mlir.ShardingContext(mesh.size, tuple(mesh.devices.flat), mesh.abstract_mesh)
    return ctx.replace(module_context=ctx.module_context.replace(axis_context=axes))


class Callbacks:
    """`buffer_callback` for code that joins a program after JAX has lowered it.

    A program calls Python by a number in a list, which is fixed before it is compiled. This takes
    one place in that list, for all the functions that are yet to come.
    """

    def __init__(self, host_callbacks: list[Any]) -> None:
        self._index = np.uint64(len(host_callbacks))
        self._functions: list[Callable[..., None]] = []
        host_callbacks.append(self._serve)

    @property
    def used(self) -> bool:
        return bool(self._functions)

    def _serve(self, context: Any, number: Any, *buffers: Any) -> tuple[()]:
        self._functions[int(np.asarray(number))](context, *buffers)
        return ()

    def buffer_callback(
        self,
        function: Callable[..., None],
        results: Any,
        *,
        has_side_effect: bool = False,
        input_output_aliases: dict[int, int] | None = None,
    ) -> Callable[..., Any]:
        tree: Any = jax.tree.structure(results)
        number = np.int32(len(self._functions))

        def serve(context: Any, *buffers: Any) -> None:
            split = len(buffers) - tree.num_leaves
            function(context, jax.tree.unflatten(tree, buffers[split:]), *buffers[:split])

        self._functions.append(serve)
        aliases = {1 + operand: result for operand, result in (input_output_aliases or {}).items()}
        call = jax.ffi.ffi_call(
            _CALLBACK_TARGET, results, has_side_effect=has_side_effect, input_output_aliases=aliases
        )
        return functools.partial(call, number, index=self._index)


def device_order(sharding: Sharding) -> tuple[Any, ...]:
    """The devices of a sharding that has a mesh or a single device."""
    if isinstance(sharding, NamedSharding):
        return tuple(np.ravel(sharding.mesh.devices))
    [device] = sharding.device_set
    return (device,)


def _wraps_sums() -> bool:
    """Whether an unreduced array wraps a plain one with a leading dimension for each such axis.

    That is so from 0.11 on. Before, it is a plain array whose replicas differ.
    """
    mesh = AbstractMesh((2,), ("x",), (jax.sharding.AxisType.Explicit,))
    sums = NamedSharding(mesh, PartitionSpec(unreduced={"x"}))
    return bool(jax.typeof(jax.ShapeDtypeStruct((), np.float32, sharding=sums)).is_high)


def register_lowering(primitive: Primitive, rule: Callable[..., Any], *, cacheable: bool) -> None:
    """Lower `primitive` by `rule(platform, ctx, *operands, **params)`. If it has one result, its
    types may be unreduced."""

    def register(primitive: Primitive, rule: Callable[..., Any]) -> None:
        mlir.register_lowering(primitive, functools.partial(rule, "gpu"), cacheable=cacheable)
        for platform in ("cpu", "tpu"):
            mlir.register_lowering(primitive, functools.partial(rule, platform), platform)

    register(primitive, rule)
    if primitive.multiple_results or not _wraps_sums():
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
        made = fun(*(a.raise_val(v) for a, v in zip(avals, values, strict=True)))
        return list(map(_plain, made if isinstance(made, list) else [made]))

    ctx = ctx.replace(avals_in=tuple(aval.lo_ty()[0] for aval in avals))
    # JAX 0.10 would lower a `shard_map` on an abstract mesh with the axes of the caller's.
    with jax.core.eval_context(), jax.set_mesh(None) if is_eager() else contextlib.nullcontext():
        return mlir.lower_fun(on_plain)(ctx, *operands)


def is_sum(spec: PartitionSpec) -> bool:
    """Whether any unreduced axes hold addends. From 0.11 on, they may hold maxima or minima."""
    kind = getattr(spec, "unreduced_kind", None)
    return kind is None or kind.name == "sum"


# Arrays and their buffers.


def data(x: jax.Array) -> jax.Array:
    """The array itself, or for PRNG keys the integers that they are made of."""
    # Every leaf comes by here, and `issubdtype` is slow.
    keys = not isinstance(x.dtype, np.dtype) and jax.dtypes.issubdtype(x.dtype, jax.dtypes.extended)
    return jax.random.key_data(x) if keys else x


def buffers(x: jax.Array) -> list[Any]:
    """This process's tiles of `x`, in the order of its devices, with no copy."""
    return [shard.data for shard in _plain(x).addressable_shards]


def buffer_shape(aval: Any, tile_shape: tuple[int, ...]) -> tuple[int, ...]:
    """That of a tile, after a 1 for each unreduced axis of `aval` where JAX wraps such arrays."""
    [plain] = aval.lo_ty()
    return (*[1] * (plain.ndim - aval.ndim), *tile_shape)


def assemble(like: ShapedArray, sharding: Sharding, tiles: Sequence[Any]) -> Any:
    """The array made of `tiles`, with no copy. Unlike JAX's own function, it keeps a weak type."""
    if isinstance(sharding, NamedSharding) and sharding.spec.unreduced:
        aval = array_type(like, sharding)
        if aval.is_high:
            [plain] = aval.lo_ty()
            return aval.raise_val(assemble(plain, _unwrapped(sharding, plain), tiles))
    dtype = None if tiles else like.dtype  # one that is given is narrowed, unless x64 is enabled
    x = jax.make_array_from_single_device_arrays(like.shape, sharding, list(tiles), dtype=dtype)
    if not like.weak_type:
        return x
    put = _need(_BATCHED_PUT, "redistribute of a weakly typed value, such as a Python scalar,")
    tiles = buffers(x)
    return put(array_type(like, sharding), sharding, tiles, [tile.device for tile in tiles])


def relabel(x: jax.Array, like: ShapedArray, sharding: Sharding) -> Any:
    """The buffers of `x` that are on the devices of `sharding`, as an array laid out by it."""
    devices, shards = sharding.device_set, _plain(x).addressable_shards
    return assemble(like, sharding, [shard.data for shard in shards if shard.device in devices])


def laid_out(x: jax.Array, like: ShapedArray, sharding: Sharding) -> Any:
    """The same, but `x` itself if it has that very sharding."""
    return x if x.sharding == sharding else relabel(x, like, sharding)


def copied(x: jax.Array) -> Any:
    """The same tiles on the same devices, in memory of their own."""
    return assemble(jax.typeof(x), x.sharding, jax.device_put(buffers(x), may_alias=False))


def addresses(x: jax.Array) -> set[object]:
    """What an array has in common with any other that shares a buffer with it."""
    return (
        {id(x)}
        if x.is_deleted()
        else {id(x), *(t.unsafe_buffer_pointer() for t in buffers(data(x)))}
    )


def array_type(like: ShapedArray, sharding: Sharding) -> Any:
    """The type of an array with the shape and elements of `like`, laid out by `sharding`."""
    # A `ShapeDtypeStruct` would narrow a 64-bit dtype, unless those are enabled just now.
    laid_out = jax.typeof(jax.ShapeDtypeStruct(like.shape, np.float32, sharding=sharding))
    return laid_out.update(dtype=like.dtype, weak_type=like.weak_type)


def host_views(x: Any) -> dict[int, NDArray[Any]]:
    """The tiles of an array on CPU devices, by device id, as NumPy views of their buffers."""
    # `asarray` is the quicker for NumPy's own dtypes. For bfloat16, it adds 20% to a small move.
    if x.dtype.isbuiltin != 1 and (view := _find(_TO_NUMPY, x.__class__)):
        return {shard.device.id: view(shard.data)[0] for shard in x.addressable_shards}
    return {shard.device.id: np.asarray(shard.data) for shard in x.addressable_shards}


def from_host(aval: Any, sharding: Sharding, tiles: list[Any], devices: list[Any]) -> Any:
    """The array made of NumPy tiles, at a fraction of the cost of `jax.device_put`.

    The tiles have the dtype of `aval`, and keep it even if it has 64 bits. If they are JAX's, and
    on their devices already, they are not copied.
    """
    if aval.is_high:
        [plain], tiles = aval.lo_ty(), [t.reshape(buffer_shape(aval, t.shape)) for t in tiles]
        return aval.raise_val(from_host(plain, _unwrapped(sharding, plain), tiles, devices))
    if (put := _find(_BATCHED_PUT)) is None:
        single: Any = jax.sharding.make_single_device_sharding
        places = [single(device, memory_kind=sharding.memory_kind) for device in devices]
        with jax.enable_x64():
            return assemble(aval, sharding, jax.device_put(tiles, places))
    # To JAX this transfer is implicit, but the caller has asked for it.
    config: Any = jax.config
    if config.jax_transfer_guard_host_to_device not in ("log", "disallow"):
        return put(aval, sharding, tiles, devices, enable_x64=True)
    with jax.transfer_guard_host_to_device("allow"):
        return put(aval, sharding, tiles, devices, enable_x64=True)


def _unwrapped(sharding: Any, plain: ShapedArray) -> Any:
    """The sharding of the array, of type `plain`, that an unreduced one wraps."""
    return sharding.update(spec=plain.sharding.spec)


def _plain(x: Any) -> Any:
    """The array that an unreduced one wraps, or else `x`."""
    return x if isinstance(x, Tracer) else jax.typeof(x).lower_val(x)[0]

"""JAX's shardings as plain data, and back. JAX is imported only when a sharding is asked for."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from redist.typesys.errors import RedistError, show
from redist.typesys.mesh import Mesh

# The attribute in which a direct move tells a reader of HLO what each device receives, and how its
# value starts if that is not known.
RECEIVED, UNTOLD = "redist_received", "untold"


def mesh_from_jax(mesh: Any) -> Mesh:
    """The mesh for a JAX mesh. An abstract one has the default ids."""
    import jax

    return Mesh(mesh.shape, mesh.devices if isinstance(mesh, jax.sharding.Mesh) else None)


def read_sharding(sharding: Any) -> tuple[Mesh, Any]:
    """The mesh and the spec of a JAX sharding."""
    import jax

    if isinstance(sharding, jax.sharding.NamedSharding):
        return mesh_from_jax(sharding.mesh), sharding.spec
    if isinstance(sharding, jax.sharding.Sharding) and sharding.num_devices == 1:
        return Mesh({}, list(sharding.device_set)), ()
    raise RedistError(
        f"sharding must be a NamedSharding or a SingleDeviceSharding, got {show(sharding)}"
    )


def named_sharding(
    mesh: Mesh, spec: Sequence[Any], unreduced: Sequence[Any], near: Any = None
) -> Any:
    """A sharding on `jax.set_mesh`'s mesh if that is `mesh`, else on a new one.

    Ids are those of one platform: that of the device `near`, or of that mesh, or JAX's default.
    """
    import jax

    try:
        found = jax.sharding.get_mesh()
    except ValueError:  # inside jit, JAX shows only the abstract mesh
        found = None
    if found is None or found.empty or mesh_from_jax(found) != mesh:
        near = near or (jax.devices()[0] if found is None or found.empty else found.devices.flat[0])
        by_id = {device.id: device for device in near.client.devices()}
        if missing := [device for device in mesh.devices if device not in by_id]:
            raise RedistError(
                f"the mesh names devices {show(missing)}, but JAX has {show(list(by_id))}"
            )
        grid = np.array([by_id[i] for i in mesh.devices]).reshape(tuple(mesh.shape.values()))
        # JAX allows unreduced axes on Explicit meshes only.
        kind = jax.sharding.AxisType.Explicit if unreduced else jax.sharding.AxisType.Auto
        found = jax.sharding.Mesh(grid, tuple(mesh.shape), axis_types=(kind,) * grid.ndim)
    partition_spec: Any = jax.sharding.PartitionSpec
    return jax.sharding.NamedSharding(found, partition_spec(*spec, unreduced=frozenset(unreduced)))

"""`redist.plan`."""

from typing import Any

from redist.synthesis import Options, collectives, synthesize
from redist.typesys import Layout, Plan, RedistError

Plan.refute_cheaper = collectives.refute_cheaper


def plan(src: Layout, dst: Layout, dtype: Any = None, **options: Any) -> Plan:
    """Find a memory-bounded way from one layout to another. It needs no devices.

    Args:
        src: the layout that the array has.
        dst: the layout that it should have.
        dtype: the element type, such as "float32", "bf16" or a NumPy dtype. It is required.
        **options: `strategy` is "auto" (the quickest under the cost model), "collectives" (native
            collectives with the least traffic) or "exchange" (every block straight from a holder).
            `max_temp_bytes` bounds each device's temporaries. `topology` is "cpu" (the default),
            "gpu", "tpu", "mpi" or a `Topology`.

    >>> from redist import Mesh
    >>> mesh = Mesh({"x": 2, "y": 3})
    >>> src, dst = Layout(mesh, (6,), ["x"]), Layout(mesh, (6,), ["y"])
    >>> [step.kind for step in plan(src, dst, "float32", strategy="collectives").steps]
    ['slice', 'permute', 'all_gather']
    """
    if dtype is None:
        raise RedistError("dtype is required, as in redist.plan(src, dst, dtype='float32')")
    return synthesize(src, dst, dtype, Options.parse(**options))

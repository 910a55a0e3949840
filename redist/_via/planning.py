"""`redist.plan` with `via`."""

from __future__ import annotations

from typing import Any

from redist._via import tracing
from redist.synthesis import Options
from redist.synthesis.plan import ViaPlan
from redist.synthesis.via import ViaRequest, checked_layout, planned
from redist.typesys import dtypes
from redist.typesys.errors import RedistError
from redist.typesys.trees import Numbered
from redist.typesys.via.moves import Typed


def plan(src: Any, dst: Any, dtype: Any, via: Any, options: Options) -> ViaPlan:
    return planned(*read(src, dst, dtype, via), options)


def read(src: Any, dst: Any, dtype: Any, via: Any) -> tuple[ViaRequest, tuple[Any, Any]]:
    """The checked arguments of `redist.plan`, and the trees of the sources and the results."""
    _, tree = tracing.flattened(src)
    given, sources = tree.unflatten(range(tree.num_leaves)), []
    if dtype is None:
        raise RedistError("dtype is required, as in redist.plan(src, dst, 'float32', via=f)")
    for leaf in Numbered(given, "src", src=src, dtype=dtype).leaves:
        layout = checked_layout(leaf.specs["src"], "src" + leaf.path)
        if not tracing.has_dtype(own := dtypes.as_dtype(leaf.specs["dtype"])):
            raise RedistError(
                f"x{leaf.path} has dtype {own}, which JAX lacks, so via cannot be traced on it; "
                "pass a view as unsigned integers, or make each field of a record a leaf"
            )
        sources.append(Typed(layout, own))
    types = [(each.layout.shape, each.dtype) for each in sources]
    (made, pieced), results = tracing.converted(via, given, types, x64=True), []
    for leaf in Numbered(made, "via(x)", dst=dst).leaves:
        layout = checked_layout(leaf.specs["dst"], "dst" + leaf.path)
        shape, result, _ = pieced[leaf.value]
        if layout.shape != shape:
            raise RedistError(
                f"dst{leaf.path} has shape {layout.shape}, but via(x){leaf.path} has shape "
                f"{shape}; give a layout of that shape"
            )
        results.append(Typed(layout, result))
    pieces = tuple(result.pieces for result in pieced)
    return ViaRequest(tuple(sources), tuple(results), pieces), (given, made)

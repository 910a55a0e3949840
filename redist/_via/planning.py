"""`redist.plan` with `via`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import jax

from redist._via import tracing
from redist.synthesis import Options
from redist.synthesis.plan import ViaPlan
from redist.synthesis.via import ViaRequest, checked_layout, planned
from redist.typesys import dtypes
from redist.typesys.dtypes import DType
from redist.typesys.errors import RedistError, show
from redist.typesys.trees import Numbered
from redist.typesys.via.moves import Typed


def plan(src: Any, dst: Any, dtype: Any, via: Any, options: Options) -> ViaPlan:
    return planned(*read(src, dst, dtype, via), options)


def read(src: Any, dst: Any, dtype: Any, via: Any) -> tuple[ViaRequest, tuple[Any, Any]]:
    """The checked arguments of `redist.plan`, and the trees of the sources and the results."""
    tree = _structure(src)
    given, sources = tree.unflatten(range(tree.num_leaves)), []
    if dtype is None:
        raise RedistError("dtype is required, as in redist.plan(src, dst, 'float32', via=f)")
    for leaf in Numbered(given, "src", src=src, dtype=dtype).leaves:
        layout = checked_layout(leaf.specs["src"], "src" + leaf.path)
        sources.append(Typed(layout, _traceable(leaf.specs["dtype"], leaf.path)))
    with jax.enable_x64():
        shapes = [jax.ShapeDtypeStruct(each.layout.shape, each.dtype) for each in sources]
    traced = tracing.trace(via, tree, shapes, x64=True)
    for other in traced.others.values():
        raise RedistError(f"via must give arrays, but gives {show(other)}; drop that leaf")

    made, results = traced.tree.unflatten(range(len(traced.results))), []
    for leaf in Numbered(made, "via(x)", dst=dst).leaves:
        layout = checked_layout(leaf.specs["dst"], "dst" + leaf.path)
        shape, result, _ = traced.results[leaf.value]
        if layout.shape != shape:
            raise RedistError(
                f"dst{leaf.path} has shape {layout.shape}, but via(x){leaf.path} has shape "
                f"{shape}; give a layout of that shape"
            )
        results.append(Typed(layout, result))
    pieces = tuple(result.pieces for result in traced.results)
    return ViaRequest(tuple(sources), tuple(results), pieces), (given, made)


def _structure(src: Any) -> Any:
    try:
        leaves, tree = jax.tree.flatten(src)
    except (TypeError, ValueError) as error:
        raise RedistError(
            f"JAX cannot take the tree of sources apart, so via cannot be traced on it: {error}"
        ) from None
    for leaf in leaves:
        if isinstance(leaf, Mapping | list | tuple):
            raise RedistError(
                f"the tree of sources has a {type(leaf).__name__}, which JAX takes for a leaf, so "
                "via cannot be traced on it; pass plain dicts, lists and tuples"
            )
    return tree


def _traceable(given: Any, path: str) -> DType:
    dtype = dtypes.as_dtype(given)
    if not tracing.has_dtype(dtype):
        raise RedistError(
            f"x{path} has dtype {dtype}, which JAX lacks, so via cannot be traced on it; pass a "
            "view as unsigned integers, or make each field of a record a leaf"
        )
    return dtype

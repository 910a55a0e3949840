"""Walking and querying MLIR. Nothing here knows of shardings, and jaxlib has the builders."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from jax.extend.mlir import ir, passmanager
from jax.interpreters.mlir import module_to_bytecode

from redist.typesys.dtypes import DType, from_xla

if TYPE_CHECKING:
    Op = Any
    Value = Any
    Module = Any
else:
    Op, Value, Module = ir.Operation, ir.Value, ir.Module


def walk(op: Op) -> list[Op]:
    """Everything inside `op`, in the order in which it runs: an operation after its regions."""
    found: list[Op] = []

    def visit(inner: Op) -> Any:
        found.append(inner)
        return ir.WalkResult.ADVANCE

    op.operation.walk(visit)
    return found[:-1]


def find(op: Op, name: str) -> list[Op]:
    return [inner for inner in walk(op) if inner.name == name]


def ancestors(op: Op) -> Iterator[Op]:
    while (op := op.parent) is not None:
        yield op


def body(op: Op, region: int = 0) -> Any:
    return op.regions[region].blocks[0]


def statements(block: Any) -> list[Op]:
    return [op.operation for op in block.operations]


def producer(value: Value) -> Op | None:
    """The operation that makes `value`, or None for the argument of a block."""
    return None if isinstance(value.owner, ir.Block) else value.owner.operation


def made_by(value: Value, *names: str) -> Op | None:
    op = producer(value)
    return op if op is not None and op.name in names else None


def users(value: Value) -> list[Op]:
    """One entry for each use."""
    return [use.owner.operation for use in value.uses]


def clone(op: Op, operands: Sequence[Value], types: Sequence[Any] = ()) -> Op:
    """A copy of `op` at the current insertion point, on other operands, with other `types`."""
    copy = op.clone().operation
    for place, operand in enumerate(operands):
        copy.operands[place] = operand
    for result, kind in zip(copy.results, types, strict=False):
        result.set_type(kind)
    return copy


def replace(op: Op, others: Sequence[Value]) -> None:
    for result, value in zip(op.results, others, strict=True):
        result.replace_all_uses_with(value)
    op.erase()


def copy_module(module: Module, context: Any = None) -> Module:
    return ir.Module.parse(module_to_bytecode(module), context or module.context)


def run_passes(module: Module, pipeline: str) -> None:
    passmanager.PassManager.parse(f"builtin.module({pipeline})").run(module.operation)


def meshes(module: Module) -> list[Op]:
    return [op for op in statements(module.body) if op.name == "sdy.mesh"]


def is_chlo(op: Op) -> bool:
    return bool(op.name.startswith("chlo."))


def calls(op: Op, target: str) -> bool:
    """Whether `op` is the custom call named `target`."""
    return op.name == "stablehlo.custom_call" and symbol(op, "call_target_name") == target


def values(op: Op) -> list[Value]:
    return [*op.operands, *op.results]


def symbol(op: Op, attribute: str = "sym_name") -> str:
    return str(op.attributes[attribute].value)


def shape(value: Value) -> tuple[int, ...]:
    return tuple(value.type.shape)


def is_array(value: Value) -> bool:
    return isinstance(value.type, ir.RankedTensorType)


def tensor(sizes: Sequence[int], like: Value) -> Any:
    return ir.RankedTensorType.get(list(sizes), like.type.element_type)


def dtype(value: Value) -> DType:
    name = str(value.type.element_type)
    renamed = {"i1": "bool", "complex<f32>": "c64", "complex<f64>": "c128"}
    return from_xla(renamed.get(name, name.replace("ui", "u")))


def scalar(value: Value) -> Any:
    """The number that `value` is known to be, or None."""
    op = made_by(value, "sdy.constant", "stablehlo.constant")
    if op is None or not op.attributes["value"].is_splat:
        return None
    return getattr(op.attributes["value"].get_splat_value(), "value", None)

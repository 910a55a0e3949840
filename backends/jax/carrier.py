"""Takes messages from the devices of one mesh to those of another, each to its receivers alone.

Within a process they are copied from device to device. Between processes they go by `ppermute`, in
one program on the devices of both meshes. Every process touches only its own devices.
"""

import functools
import operator
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import ShapedArray
from jax.sharding import NamedSharding

from redist.backends.jax import compat, program
from redist.backends.jax.compilers import platforms
from redist.typesys.dtypes import DType
from redist.typesys.rounds import rounds

Mesh = Any  # JAX's, with devices
Origins = tuple[tuple[tuple[int, int], ...], ...]  # by receiver and slot: a sender and its slot
Stacks = Sequence[Sequence[jax.Array]]  # by lane and slot; each has a row for every device
_Held = dict[tuple[int, int, Any], jax.Array]  # one device's message, by lane, slot and device

NOBODY = -1  # the origin of a slot that a receiver with fewer boxes than others does not write

_BY_ID = operator.attrgetter("id")
_CONSECUTIVE = ("gpu",)


class Lane(NamedTuple):
    """Messages of one `row`'s type, encoded from `dtype`, that go by one route."""

    origins: Origins
    row: ShapedArray
    dtype: DType


class _Ends(NamedTuple):
    """The two ends of a message: each a lane, a slot and a device."""

    sent: tuple[int, int, Any]
    received: tuple[int, int, Any]


def stacked(mesh: Mesh) -> NamedSharding:
    return NamedSharding(mesh, program.Spec(mesh.axis_names))


def own_devices(mesh: Mesh) -> list[Any]:
    return [d for d in mesh.devices.flat if d.process_index == d.client.process_index()]


def program_devices(devices: Iterable[Any]) -> list[Any]:
    """The device list of a program that joins `devices`.

    XLA's GPU runtime takes device ids to count up by one, and else logs that results may be wrong.
    So on GPUs, those in between run the program too.
    """
    order = sorted(set(devices), key=_BY_ID)
    if order[0].platform not in _CONSECUTIVE:
        return order
    every = sorted(order[0].client.devices(), key=_BY_ID)
    return [device for device in every if order[0].id <= device.id <= order[-1].id]


class Carrier:
    def __init__(self, lanes: Sequence[Lane], src: Mesh, dst: Mesh) -> None:
        senders, receivers = list(src.devices.flat), list(dst.devices.flat)
        messages = [
            _Ends((number, origin, senders[sender]), (number, slot, receiver))
            for number, lane in enumerate(lanes)
            for receiver, origins in zip(receivers, lane.origins, strict=True)
            for slot, (sender, origin) in enumerate(origins)
            if sender != NOBODY
        ]
        far = [m for m in messages if m.sent[2].process_index != m.received[2].process_index]
        self._senders, self._receivers = own_devices(src), own_devices(dst)
        self._near = [m for m in set(messages).difference(far) if m.sent[2] in self._senders]
        self._hop = _Hop(lanes, far) if far else None
        self._where = stacked(dst)
        self._idle = {
            number: jax.jit(
                functools.partial(_blank, lane.row, dst.size), out_shardings=self._where
            )
            for number, lane in enumerate(lanes)
            if self._receivers and (np.array(lane.origins) == NOBODY).any()
        }
        self._types = [
            [compat.array_type(_stack(lane.row, dst.size), self._where)] * len(lane.origins[0])
            for lane in lanes
        ]

    def __call__(self, stacks: Stacks) -> Stacks:
        """The receivers' stacks from the senders'. A process without such devices has none."""
        sent = {
            (lane, slot, device): stack.addressable_data(i)
            for lane, slots in enumerate(stacks)
            for slot, stack in enumerate(slots)
            for i, device in enumerate(self._senders)
        }
        held = {message.received: sent[message.sent] for message in self._near}
        if self._hop:
            held |= self._hop(sent)
        own = self._receivers
        for lane, blank in self._idle.items():
            for device, row in zip(own, compat.buffers(blank()), strict=True):
                for slot in range(len(self._types[lane])):
                    held.setdefault((lane, slot, device), row)
        return [
            [
                compat.from_host(aval, self._where, [held[lane, slot, d] for d in own], own)
                for slot, aval in enumerate(types)
            ]
            for lane, types in enumerate(self._types if own else ())
        ]


class _Hop:
    """The messages between processes, in rounds. A device that sits one out gives a stand-in."""

    def __init__(self, lanes: Sequence[Lane], far: list[_Ends]) -> None:
        order = program_devices(end[2] for message in far for end in message)
        rank = {device: i for i, device in enumerate(order)}
        self._line, self._lanes = program.line(order), lanes
        self._own = own_devices(self._line.mesh)
        self._rounds: list[list[_Ends]] = []
        for lane in range(len(lanes)):
            if own := [message for message in far if message.sent[0] == lane]:
                pairs = np.array([[rank[end[2]] for end in message] for message in own])
                self._rounds += ([own[i] for i in turn] for turn in rounds(*pairs.T))

        def send(messages: list[_Ends], x: jax.Array) -> jax.Array:
            dtype = lanes[messages[0].sent[0]].dtype
            pairs = [(rank[m.sent[2]], rank[m.received[2]]) for m in messages]
            permute = functools.partial(jax.lax.ppermute, axis_name="devices", perm=pairs)
            return platforms.lowering_for(order[0].platform, dtype).send(permute, x, dtype, x.ndim)

        def hop(*rows: jax.Array) -> list[jax.Array]:
            return list(map(send, self._rounds, rows))

        def stand_ins() -> list[jax.Array]:
            return [_blank(lane.row, len(self._own)) for lane in lanes]

        spec = self._line.spec
        self._run = jax.jit(program.on_tiles(hop, self._line.mesh, spec, spec))
        self._stand_ins = jax.jit(stand_ins, out_shardings=program.line(self._own or order))

    def __call__(self, sent: _Held) -> _Held:
        if not self._own:
            return {}
        stand_ins, operands = list(map(compat.buffers, self._stand_ins())), []
        for messages in self._rounds:
            lane, given = messages[0].sent[0], {m.sent[2]: sent.get(m.sent) for m in messages}
            rows = [given.get(d, row) for d, row in zip(self._own, stand_ins[lane], strict=True)]
            stack = _stack(self._lanes[lane].row, self._line.mesh.size)
            operands.append(compat.assemble(stack, self._line, rows))
        arrived: _Held = {}
        for messages, moved in zip(
            self._rounds, jax.block_until_ready(self._run(*operands)), strict=True
        ):
            got = dict(zip(self._own, compat.buffers(moved), strict=True))
            arrived |= {m.received: got[m.received[2]] for m in messages if m.received[2] in got}
        return arrived


def _blank(row: ShapedArray, devices: int) -> jax.Array:
    return jnp.zeros(_stack(row, devices).shape, row.dtype)


def _stack(row: ShapedArray, devices: int) -> ShapedArray:
    return ShapedArray((devices, *row.shape[1:]), row.dtype)

"""`redist.estimate`, against JAX's index maps and the programs that a call compiles."""

from collections import Counter

import jax
import numpy as np
import pytest
from jax import NamedSharding, P
from jax_helpers import grid, numbers, put

from redist import RedistError, estimate, redistribute
from redist._jax import compiled, request
from redist._xla import hlo

MESH, FEWER = grid(), grid("auto", (2, 2), ids=[7, 5, 6, 4])


def shaped(shape, mesh, spec, dtype="float32"):
    return jax.ShapeDtypeStruct(shape, dtype, sharding=NamedSharding(mesh, spec))


def owners(x):
    """The id of the one device that holds each element."""
    found = np.empty(x.shape, int)
    for device, box in x.sharding.devices_indices_map(x.shape).items():
        found[box] = device.id
    return found


def test_the_figures_are_what_devices_lack_by_jaxs_index_maps(monkeypatch):
    monkeypatch.setattr(request, "host", lambda device: device.id // 2)
    monkeypatch.setattr("redist._estimate.host", request.host)
    x = [shaped((16, 24), MESH, P("x", "y"))] * 2 + [shaped((48, 8), MESH, P(("y", "x")))] * 2
    dst = [shaped((16, 24), FEWER, P("y"), "bfloat16"), shaped((16, 24), MESH, P(None, "x"))]
    dst += [shaped((48, 8), FEWER, P(None, "x"))] * 2
    received, sent, far = Counter(), Counter(), Counter()
    for old, new in zip(x, dst, strict=True):
        for device, box in new.sharding.devices_indices_map(new.shape).items():
            for owner, count in Counter(owners(old)[box].ravel().tolist()).items():
                size = count * new.dtype.itemsize * (owner != device.id)
                received[device.id] += size
                sent[owner] += size
                far[device.id] += size * (owner // 2 != device.id // 2)
    size = estimate(x, dst, strategy="exchange")
    figures = size.traffic_bytes, size.sent_bytes, size.network_bytes
    assert figures == tuple(max(each.values()) for each in (received, sent, far))


@pytest.mark.parametrize("budget", [None, 2**17])
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_it_tells_what_the_programs_of_the_call_take(monkeypatch, dtype, budget):
    x = put([numbers(512, 512), *[numbers(8, 8 * n) for n in (1, 2, 3)]], MESH, P("x", "y"))
    dst = [shaped(leaf.shape, MESH, P("y", "x"), dtype) for leaf in x]
    options = {"strategy": "collectives", "max_temp_bytes": budget}
    programs, call = [], compiled.Compiled.__call__

    def watched(self, *arguments):
        programs.append(self.program)
        return call(self, *arguments)

    monkeypatch.setattr(compiled.Compiled, "__call__", watched)
    redistribute(x, dst, **options)
    size = estimate(x, dst, **options)
    assert size.traffic_bytes == sum(hlo.traffic_bytes(p.as_text()) for p in programs)
    used = max(p.memory_analysis().temp_size_in_bytes for p in programs)
    assert used <= size.temp_bytes <= (budget or 5 * used)


def test_it_compiles_nothing_and_prints():
    x = {
        "w": shaped((1024, 768), MESH, P("x")),
        "key": shaped((4,), MESH, P(), jax.random.key(0).dtype),
        "host": np.zeros(8),
        "shape": jax.ShapeDtypeStruct((8,), "float32"),
        "name": "run 7",
    }
    dst, events = dict.fromkeys(x, NamedSharding(MESH, P())) | {"name": None}, []

    def listen(event, seconds, **_):
        events.append(event.endswith("backend_compile_duration"))

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        size = estimate(x, dst)
        estimate(x, dst, strategy="collectives")
        estimate(x["w"], FEWER, topology="gpu")
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
    assert not any(events)
    assert str(size) == (
        "                  busiest device  all devices\n"
        "received                2.25 MiB       18 MiB\n"
        "sent                    2.25 MiB       18 MiB\n"
        "from other hosts             0 B          0 B\n"
        "temporaries                  0 B"
    )


@pytest.mark.parametrize(
    ("x", "options", "message"),
    [
        (shaped((8, 8), MESH.abstract_mesh, P("x")), {}, r"^x\[0\]: x = .* its mesh is abstract"),
        (shaped((8, 8), MESH, P("x")), {"max_temp_bytes": 1}, r"^x\[0\]: .* too little"),
        (shaped((8, 8), MESH, P("x")), {"donate": True}, "unknown option 'donate'"),
        (shaped((8, 8), MESH, P("x")), {"via": list, "op": "add"}, "op='add' excludes via="),
        (shaped((8, 8), MESH, P("x")), {"via": list, "strategy": "in_place"}, "excludes via="),
    ],
)
def test_it_refuses_what_the_call_would(x, options, message):
    with pytest.raises(RedistError, match=message):
        estimate([x], NamedSharding(MESH, P(None, "x")), **options)


def test_a_traced_array_is_refused_and_not_taken_to_be_on_the_host():
    sized = jax.jit(lambda x: estimate([x], NamedSharding(MESH, P())).traffic_bytes)
    with pytest.raises(RedistError, match="x is traced"):
        sized.trace(shaped((8, 8), MESH, P("x")))

"""The messages of an exchange of boxes, replayed on lists of indices."""

import random

import pytest

from redist.typesys.runs import Run, Shift


def random_shift(seed):
    rng = random.Random(seed)
    parts, size = rng.choice([1, 2, 3, 8]), rng.randint(1, 60)
    step, start = rng.choice([1, 1, 2, 7, -1]), rng.randrange(size)
    length = rng.randint(0, len(range(start, size if step > 0 else -1, step)))
    run = Run(length, start, step, rng.randint(-10, 20), rng.choice([1, 1, 2, 5]))
    tile = rng.choice([-(-size // parts)] * 4 + [None])
    return Shift(0, parts, (run,), (tile,), rng.randint(1, 20))


SHIFTS = list(map(random_shift, range(500)))


def test_every_index_arrives_once_and_where_its_run_leads():
    for shift in SHIFTS:
        [run], [tile] = shift.runs, shift.tiles
        wanted = [(run.to + i * run.to_step, run.start + i * run.step) for i in range(run.length)]
        arrived = []
        for message in (message for each in shift.rounds for message in each.messages):
            for i in range(message.length):
                read, write = message.read + i * run.step, message.write + i * run.to_step
                assert 0 <= write < shift.extent and (tile is None or 0 <= read < tile)
                index = message.sender * (tile or 0) + read
                arrived.append((message.receiver * shift.extent + write, index))
        assert sorted(arrived) == [w for w in wanted if 0 <= w[0] < shift.parts * shift.extent]


def test_a_round_is_a_permute_with_its_longest_message_first():
    for each in (each for shift in SHIFTS for each in shift.rounds):
        lengths, senders, receivers, *_ = zip(*each.messages, strict=True)
        assert len(set(senders)) == len(set(receivers)) == len(lengths)
        assert lengths[0] == max(lengths)
        assert {m.sender == m.receiver for m in each.messages} == {each.is_local}


@pytest.mark.parametrize(
    ("run", "tile", "received"),
    [
        (Run(80), 10, 0),
        (Run(77, start=3), 10, 3),
        (Run(80, start=79, step=-1), 10, 10),
        (Run(65, to=15), 10, 10),
        (Run(80, start=79, step=-1), None, 0),
    ],
)
def test_a_device_receives_only_what_it_lacks(run, tile, received):
    assert Shift(0, 8, (run,), (tile,), 10).received == received

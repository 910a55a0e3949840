"""Messages arranged in rounds, in each of which a device sends one and receives one at most."""

from collections import defaultdict

import numpy as np

from redist.typesys.messages import Messages


def rounds(table: Messages) -> list[Messages]:
    """As few rounds as the busiest sender or receiver has messages: König's edge colouring."""
    senders, receivers = table.sender.tolist(), table.receiver.tolist()
    # For each device, its message in each round so far.
    sends: defaultdict[int, dict[int, int]] = defaultdict(dict)
    gets: defaultdict[int, dict[int, int]] = defaultdict(dict)
    colour = [0] * len(senders)

    def assign(row: int, turn: int) -> None:
        colour[row] = turn
        sends[senders[row]][turn] = gets[receivers[row]][turn] = row

    def first_free(busy: dict[int, int]) -> int:
        return next(turn for turn in range(len(busy), -1, -1) if turn not in busy)

    # Shifts by one distance are matchings already, so in this order conflicts are rare.
    ring = int(max(table.sender.max(initial=0), table.receiver.max(initial=0))) + 1
    for row in np.argsort((table.receiver - table.sender) % ring, kind="stable").tolist():
        turn, other = first_free(sends[senders[row]]), first_free(gets[receivers[row]])
        # If the receiver is busy at `turn`, swap the two rounds along the alternating path from it.
        path, link = [], gets[receivers[row]].get(turn)
        while link is not None:
            path.append(link)
            forward = len(path) % 2
            link = sends[senders[link]].get(other) if forward else gets[receivers[link]].get(turn)
        for link in path:
            del sends[senders[link]][colour[link]], gets[receivers[link]][colour[link]]
        for link in path:
            assign(link, turn + other - colour[link])
        assign(row, turn)

    colours = np.array(colour, np.int64)
    return [table.select(colours == turn) for turn in np.unique(colours)]

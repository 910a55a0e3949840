"""Gives each node a label, so that the costs of all labels and all pairs of them add up least.

Three stages leave HiGHS a small integer program. Chains are folded into their neighbours, which
loses nothing. Message passing (Kolmogorov's TRW-S) then bounds the cost from below, and tells how
much each label would add to that. Only the most promising labels remain.

Every stage is bounded by its work, never by the clock, so that all processes find the same labels.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from redist.typesys.mesh import Ints

Costs = NDArray[np.float64]
Labels = dict[int, int]

_SWEEPS = 200
_LABELS = 8  # that HiGHS gets for a node, besides those of known solutions
_BRANCHES = 50
_GAP = 0.002
_FOLDED = 2**24  # the entries of the largest table, which has a dimension for each of three nodes


def solve(
    alone: Sequence[Costs], pairs: Mapping[tuple[int, int], Costs], start: Sequence[int]
) -> list[int]:
    """The labels, which cost no more than `start`. No cost is negative, and some are infinite.

    Messages pass most quickly if nodes are near their neighbours in the order.
    """
    network = _Network(alone, pairs, start)
    folded = network.fold()
    labels = network.best({node: start[node] for node in network.alone})
    for node, neighbours, table in reversed(folded):
        labels[node] = int(table[tuple(labels[other] for other in neighbours)])
    return [labels[node] for node in range(len(alone))]


class _Network:
    """`pairs[i][j]` has a row for each label of i, and is a view of `pairs[j][i]`."""

    def __init__(
        self, alone: Sequence[Costs], pairs: Mapping[tuple[int, int], Costs], start: Sequence[int]
    ) -> None:
        # What costs more than a whole known solution is as good as infinite, and safe to subtract.
        tables = [*alone, *pairs.values()]
        known = sum(costs[label] for costs, label in zip(alone, start, strict=True))
        known += sum(costs[start[i], start[j]] for (i, j), costs in pairs.items())
        if known == np.inf:
            known = sum(costs.max(where=np.isfinite(costs), initial=0) for costs in tables)
        self.alone = {i: np.minimum(costs, 2 * known + 1) for i, costs in enumerate(alone)}
        self.pairs: dict[int, dict[int, Costs]] = {i: {} for i in self.alone}
        for (i, j), costs in pairs.items():
            self._add(i, j, np.minimum(costs, 2 * known + 1))

    def _add(self, i: int, j: int, costs: Costs) -> None:
        if i == j:
            self.alone[i] += costs.diagonal()
        elif 1 in costs.shape:  # a node with one label ties nothing together
            self.alone[i if len(costs) > 1 else j] += costs.ravel()
        else:
            self.pairs[i][j] = costs + self.pairs[i].get(j, 0)
            self.pairs[j][i] = self.pairs[i][j].T

    def fold(self) -> list[tuple[int, list[int], Ints]]:
        """Remove each node with two neighbours or fewer, and keep its best label given theirs."""
        folded, waiting = [], list(self.alone)
        for node in waiting:
            if node not in self.alone or len(self.pairs[node]) > 2:
                continue
            sizes = [len(self.alone[each]) for each in (node, *self.pairs[node])]
            if math.prod(sizes) > _FOLDED:
                continue
            total, around = self.alone.pop(node), self.pairs.pop(node)
            for other, costs in around.items():
                total = total[..., None, :] + costs.T
                del self.pairs[other][node]
            folded.append((node, ends := list(around), total.argmin(-1)))
            if len(ends) == 2:
                self._add(ends[0], ends[1], total.min(-1))
            elif ends:
                self.alone[ends[0]] += total.min(-1)
            waiting += ends
        return folded

    def cost(self, labels: Labels) -> float:
        edges = ((i, j, c) for i, around in self.pairs.items() for j, c in around.items() if i < j)
        paired = sum(costs[labels[i], labels[j]] for i, j, costs in edges)
        return float(paired + sum(self.alone[i][label] for i, label in labels.items()))

    def best(self, start: Labels) -> Labels:
        best = start
        for sweep in range(_SWEEPS):
            self._sweep(forward=sweep % 2 == 0)
            if sweep % 10 == 9:
                best = min(best, self._greedy(), key=self.cost)
                if (gap := self.cost(best) - self._bound()) <= _GAP * self.cost(best):
                    return best
        return min(best, self._exactly(best, gap) or best, key=self.cost)

    def _sweep(self, forward: bool) -> None:
        """Shift costs from the edges behind each node to those ahead. No solution's sum changes."""
        for node in self.alone if forward else reversed(self.alone):
            own, ahead = self.alone[node], []
            for other, costs in self.pairs[node].items():
                if (other > node) == forward:
                    ahead.append(costs)
                else:
                    own += (least := costs.min(1))
                    costs -= least[:, None]
            share = (own - own.min()) / max(len(ahead), len(self.pairs[node]) - len(ahead))
            own -= len(ahead) * share
            for costs in ahead:
                costs += share[:, None]

    def _bound(self) -> float:
        edges = (c for i, around in self.pairs.items() for j, c in around.items() if i < j)
        return float(sum(costs.min() for costs in (*self.alone.values(), *edges)))

    def _outlook(self, node: int, labels: Labels) -> Costs:
        """The least that each label of `node` costs, given some `labels` of others."""
        around = self.pairs[node].items()
        each = (costs[:, labels[j]] if j in labels else costs.min(1) for j, costs in around)
        return sum(each, self.alone[node])

    def _greedy(self) -> Labels:
        labels: Labels = {}
        for node in self.alone:
            labels[node] = int(self._outlook(node, labels).argmin())
        return labels

    def _exactly(self, known: Labels, gap: float) -> Labels | None:
        """A binary variable for each label, and a continuous one for each pair on an edge."""
        from scipy import optimize, sparse  # slow to load, and most programs never get here

        kept, first, costs, size = {}, {}, [], 0
        for node, own in self.alone.items():
            order = self._outlook(node, {}).argsort(kind="stable")
            kept[node] = np.union1d(order[:_LABELS], [known[node]])
            first[node], size = size, size + len(kept[node])
            costs.append(own[kept[node]] - own.min())
        binary, count = size, len(kept)
        entries = [(np.full(len(k), row), np.arange(len(k)) + first[node], 1.0)
                   for row, (node, k) in enumerate(kept.items())]  # fmt: skip
        for i, j in ((i, j) for i, around in self.pairs.items() for j in around if i < j):
            table = self.pairs[i][j][np.ix_(kept[i], kept[j])] - self.pairs[i][j].min()
            useful = np.nonzero(table <= gap * (1 + _GAP))  # the rest cannot beat `known`
            for node, labels in zip((i, j), useful, strict=True):
                each = np.arange(len(kept[node]))
                entries.append((count + labels, size + np.arange(len(labels)), 1.0))
                entries.append((count + each, first[node] + each, -1.0))
                count += len(each)
            costs.append(table[useful])
            size += len(costs[-1])
        rows, columns, signs = np.concatenate([np.broadcast_arrays(*e) for e in entries], axis=1)
        sums = np.arange(count) < len(kept)
        matrix = sparse.csr_array((signs, (rows.astype(np.int32), columns.astype(np.int32))))
        found = optimize.milp(
            np.concatenate(costs) / gap,
            integrality=np.arange(size) < binary,
            bounds=optimize.Bounds(0, 1),
            constraints=optimize.LinearConstraint(matrix, sums, sums),
            options={"node_limit": _BRANCHES, "mip_rel_gap": 0.02},
        ).x
        if found is None:
            return None
        return {i: int(k[found[first[i] : first[i] + len(k)].argmax()]) for i, k in kept.items()}

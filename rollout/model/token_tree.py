"""Token trees: prefix trees that store each shared prefix of a set of sequences once."""

from collections.abc import Iterable, Iterator
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

ROOT = -1


class TokenTree:
    """A prefix tree. Nodes are numbered in insertion order, so a parent precedes its children."""

    def __init__(self) -> None:
        self.tokens: list[int] = []
        self.positions: list[int] = []
        self.parents: list[int] = []
        self._children: dict[tuple[int, int], int] = {}
        # The first node of each node's run: a range in which every node is the child of the previous one.
        self._run_starts: list[int] = []
        # The last ancestor mask and its first node. In decoding, its nodes are the parents of the next mask's.
        self._last_mask, self._last_mask_start = np.zeros((0, 0), np.bool_), 0

    def __len__(self) -> int:
        return len(self.tokens)

    def add_tokens(self, tokens: Iterable[int], parent: int = ROOT) -> list[int]:
        """Return the path of `tokens` below `parent`, adding the nodes that are missing."""
        path = []
        for token in tokens:
            node = self._children.get((parent, token))
            if node is None:
                node = self._children[parent, token] = self._append_node(token, parent)
            path.append(parent := node)
        return path

    def append_run(self, tokens: list[int], parent: int) -> None:
        """Add a new node for each of `tokens`, as a path below `parent`. `add_tokens` never reuses them."""
        if tokens:
            first, count = self._append_node(tokens[0], parent), len(tokens) - 1
            self.tokens += tokens[1:]
            self.parents += range(first, first + count)
            self.positions += range(self.positions[first] + 1, self.positions[first] + 1 + count)
            self._run_starts += [self._run_starts[first]] * count

    def copy_node(self, node: int) -> int:
        """Return a new leaf with the token and parent of `node`. `add_tokens` never reuses it."""
        return self._append_node(self.tokens[node], self.parents[node])

    def find_runs(self, start: int = 0) -> Iterator[tuple[int, int]]:
        """Split the nodes from `start` into ranges in which every node is the child of the previous one."""
        starts = sorted({max(start, node) for node in set(self._run_starts[start:])})
        return pairwise([*starts, len(self)])

    def build_ancestor_mask(self, start: int, stop: int) -> NDArray[np.bool_]:
        """Return a row for each node from `start` to `stop` that marks it and its ancestors among `stop` columns."""
        mask = np.zeros((stop - start, stop), np.bool_)
        for row, node in zip(mask, range(start, stop), strict=True):
            while node != ROOT:
                if start <= (parent := self.parents[node]):
                    row[:] = mask[parent - start]
                    row[node] = True
                    break
                if 0 <= node - self._last_mask_start < len(self._last_mask):
                    row[: node + 1] = self._last_mask[node - self._last_mask_start, : node + 1]
                    break
                row[self._run_starts[node] : node + 1] = True
                node = self.parents[self._run_starts[node]]
        self._last_mask, self._last_mask_start = mask, start
        return mask

    def _append_node(self, token: int, parent: int) -> int:
        node = len(self.tokens)
        self.tokens.append(token)
        self.parents.append(parent)
        self.positions.append(0 if parent == ROOT else self.positions[parent] + 1)
        self._run_starts.append(self._run_starts[parent] if parent == node - 1 != ROOT else node)
        return node

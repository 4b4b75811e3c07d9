import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from rollout.model.token_tree import ROOT, TokenTree

sequences = st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=8), min_size=1, max_size=8)


@given(sequences)
def test_add_tokens_creates_one_node_per_distinct_prefix(sequences):
    tree = TokenTree()
    for sequence in sequences:
        path = tree.add_tokens(sequence)
        assert [tree.tokens[node] for node in path] == sequence
        assert [tree.positions[node] for node in path] == list(range(len(sequence)))
    assert len(tree) == len({tuple(sequence[: end + 1]) for sequence in sequences for end in range(len(sequence))})


@given(sequences, st.data())
def test_ancestor_mask_contains_only_node_and_its_ancestors(sequences, data):
    tree = TokenTree()
    for sequence in sequences:
        tree.copy_node(tree.add_tokens(sequence)[-1])
    start = data.draw(st.integers(0, len(tree) - 1))
    stop = data.draw(st.integers(start + 1, len(tree)))
    for node, row in enumerate(tree.build_ancestor_mask(start, stop), start):
        ancestors = []
        while node != ROOT:
            ancestors.append(node)
            node = tree.parents[node]
        assert np.flatnonzero(row).tolist() == ancestors[::-1]


@given(sequences, st.data())
def test_append_run_builds_same_tree_as_add_tokens(sequences, data):
    actual, expected = TokenTree(), TokenTree()
    for sequence in sequences:
        tokens = list(range(len(actual), len(actual) + len(sequence) - 1))
        parent = data.draw(st.integers(ROOT, len(actual) - 1))
        actual.append_run(tokens, parent)
        expected.add_tokens(tokens, parent)
    assert (actual.tokens, actual.parents, actual.positions) == (expected.tokens, expected.parents, expected.positions)
    start = data.draw(st.integers(0, len(actual)))
    starts = [node for node in range(start, len(actual)) if node == start or actual.parents[node] != node - 1]
    assert [run_start for run_start, _ in actual.find_runs(start)] == starts

import csv
import itertools
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import scipy.sparse as sp

from onemesh.errors import InputError
from onemesh.science import partition
from onemesh.science.partition.geometric import chain_labels, hilbert_order
from onemesh.science.partition.mapping import ranks_of_parts
from onemesh.science.partition.readers import read_graph

DATA = Path(__file__).parents[4] / "shared" / "data"


def path_graph(size):
    return sp.diags_array([np.ones(size - 1)] * 2, offsets=[-1, 1], shape=(size, size))


def grid(side):
    return sp.kronsum(path_graph(side), path_graph(side)), np.indices((side, side)).reshape(2, -1).T / side


def split(method, side, parts, weights=None):
    matrix, points = grid(side)
    return getattr(partition, method)(matrix if method == "graph" else points, parts, weights)


def clump(side, centre):
    return 1 + 12 * np.exp(-((grid(side)[1] - centre) ** 2).sum(1) / 0.03)


def test_a_path_of_three_leaves_no_part_empty(capfd):
    result = partition.graph(path_graph(3), 2)
    assert sorted(result.sizes) == [1, 2] and result.edge_cut == 1
    for size, parts in itertools.combinations_with_replacement(range(9, 1, -1), 2):
        for matrix in (path_graph(size), np.ones((size, size)), sp.csr_array((size, size))):
            assert np.ptp(partition.graph(matrix, parts).sizes) <= 1
    assert partition.graph(path_graph(12), 8, [1000] + [1] * 11).sizes.all()
    assert capfd.readouterr() == ("", "")


def test_the_measures_are_those_counted_by_hand():
    matrix = sp.random_array((60, 60), density=0.06, rng=0)
    result = partition.graph(matrix, 5)
    labels, edges = result.labels, {(i, j) for i, j in zip(*(matrix + matrix.T).nonzero())}
    cut = [(i, j) for i, j in edges if labels[i] != labels[j]]
    assert result.edge_cut == len(cut) // 2
    assert result.ghosts == len({(labels[i], j) for i, j in cut}) < len(cut)
    assert result.neighbours.tolist() == [
        len({labels[j] for i, j in cut if labels[i] == p}) for p in range(5)
    ]
    assert result.imbalance == np.bincount(labels).max() / 12


def test_edge_weights_steer_the_cut():
    ring = sp.coo_array(([9, 1.5, 9, 9, 1.5, 9], (range(6), [1, 2, 3, 4, 5, 0])))
    assert partition.graph(ring, 2, edge_weights=True).edge_cut == 3
    assert partition.graph(ring, 2).edge_cut == 2


def test_every_constraint_is_balanced():
    matrix, points = grid(20)
    weights = np.stack([np.ones(400), points.sum(1) < 0.6], 1)
    result = partition.graph(matrix, 4, weights)
    for column in weights.T:
        assert np.bincount(result.labels, column).max() <= 1.06 * column.sum() / 4
    assert result.imbalance <= 1.06


@pytest.mark.parametrize("method", ["graph", "rcb", "hilbert"])
@pytest.mark.parametrize("parts", [1, 3, 8])
def test_parts_are_balanced_by_weight_and_compact(method, parts):
    weights = clump(40, 0.3)
    labels = split(method, 40, parts, weights).labels
    assert np.bincount(labels, weights).max() < 1.04 * weights.sum() / parts
    rows, columns = grid(40)[0].nonzero()
    assert (labels[rows] != labels[columns]).sum() / 2 < 130 * parts**0.5


@pytest.mark.parametrize("method", [partition.rcb, partition.hilbert])
def test_awkward_points(method):
    assert method(np.zeros((10, 3)), 5).sizes.tolist() == [2] * 5
    assert method(np.arange(6.0), 3).labels.tolist() == [0, 0, 1, 1, 2, 2]
    assert method(np.eye(5), 4, [0, 0, 9, 0, 0]).sizes.all()
    far = np.concatenate([np.random.default_rng(0).random((99, 2)), [[1e6, 1e6]]])
    assert method(far, 4).imbalance == 1


@pytest.mark.parametrize(("dimensions", "side"), [(2, 16), (3, 8), (4, 4)])
def test_the_hilbert_curve_steps_to_a_neighbour(dimensions, side):
    points = np.indices((side,) * dimensions).reshape(dimensions, -1).T.astype(float)
    assert (np.abs(np.diff(points[hilbert_order(points)], axis=0)).sum(1) == 1).all()


def test_a_chain_is_cut_optimally():
    rng = np.random.default_rng(0)
    for _ in range(50):
        weights = rng.integers(0, 20, 9).astype(float)
        cuts = itertools.combinations(range(1, 9), 3)
        best = min(np.add.reduceat(weights, [0, *cut]).max() for cut in cuts)
        labels = chain_labels(weights, 4)
        assert np.bincount(labels, weights).max() == best and np.bincount(labels).all()


@pytest.mark.parametrize("method", ["graph", "rcb", "hilbert"])
def test_rebalancing_cures_a_clump_and_then_moves_little(method):
    start, weights = split(method, 80, 8), clump(80, 0.25)
    assert np.bincount(start.labels, weights).max() > 2 * weights.sum() / 8
    cured = partition.rebalance(start, weights)
    assert np.bincount(cured.labels, weights).max() <= 1.05 * weights.sum() / 8
    assert cured.moved == (cured.labels != start.labels).sum()

    start, drifted = split(method, 80, 8, weights), clump(80, 0.262)
    assert np.bincount(start.labels, drifted).max() > 1.05 * drifted.sum() / 8
    after, fresh = partition.rebalance(start, drifted), split(method, 80, 8, drifted)
    assert after.imbalance <= 1.05 and 0 < after.moved < (fresh.labels != start.labels).sum() / 3
    assert partition.rebalance(after, drifted).moved == 0
    if method == "graph":
        assert after.edge_cut < 1.2 * fresh.edge_cut


def test_rebalancing_crosses_gaps_follows_points_and_takes_constraints():
    apart = partition.graph(sp.block_diag([path_graph(50)] * 4), 4)
    assert partition.rebalance(apart, np.repeat([5, 1, 1, 1], 50)).imbalance <= 1.05
    points = grid(30)[1]
    assert partition.rebalance(split("rcb", 30, 4), clump(30, 0.2), points=points**2).imbalance <= 1.05
    both = np.stack([np.ones(900), clump(30, 0.2)], 1)
    assert partition.rebalance(split("graph", 30, 3), both).imbalance <= 1.05
    assert partition.rebalance(partition.rcb(np.arange(4.0), 2), [100, 1, 1, 1]).sizes.tolist() == [1, 3]


def test_heavy_neighbours_share_a_host():
    rng = np.random.default_rng(0)
    hosts, groups = np.arange(12) // 3, rng.permutation(12) // 3
    traffic = 50 * (groups[:, None] == groups) + rng.integers(0, 5, (12, 12))
    ranks = ranks_of_parts(traffic, 2.0 * (hosts[:, None] != hosts))
    assert sorted(ranks) == list(range(12))
    assert all(len(set(hosts[ranks[groups == group]])) == 1 for group in range(4))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: partition.graph(path_graph(3), 4), "3 vertices into 4 parts"),
        (lambda: partition.rcb(np.eye(3), 0), "3 points into 0 parts"),
        (lambda: partition.rcb([[0, 1], [np.nan, 0]], 2), "point 1 is"),
        (lambda: partition.hilbert(np.eye(3), 2, [1, -1, 1]), "weight 1 is -1"),
        (lambda: partition.rebalance(partition.rcb(np.eye(3), 2), [1, 1]), "3 items"),
        (lambda: partition.graph(sp.csr_array(([1.0], [7], [0, 1, 1]), shape=(2, 2)), 2), "malformed"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(InputError, match=message):
        call()


def test_partitioning_does_not_import_torch():
    script = "import sys, onemesh.cli.partition; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


@pytest.mark.skipif(not DATA.exists(), reason="needs the public data files")
@pytest.mark.parametrize("folder", ["graphs", "meshes", "sparse"])
def test_public_files_match_metis(folder):
    for row in csv.DictReader((DATA / folder / "EXPECTED.tsv").read_text().splitlines(), delimiter="\t"):
        graph = read_graph(DATA / folder / row["file"])
        if edges := row.get("edges") or row.get("dual_edges"):
            assert graph.adjacency.nnz == 2 * int(edges)
        # The table's cuts are for the first constraint alone.
        weights = None if graph.weights is None else graph.weights[:, 0]
        for parts in (2, 16):
            result = partition.graph(graph, parts, weights)
            assert result.sizes.all()
            if row[f"metis_cut_k{parts}"] != "-":
                assert result.edge_cut <= 1.1 * int(row[f"metis_cut_k{parts}"]), row["file"]
                assert result.imbalance <= max(1.03, float(row.get(f"imbalance_k{parts}", 0))) + 1e-3

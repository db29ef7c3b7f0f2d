import json

import meshio
import numpy as np
import pytest
from matplotlib.image import imread

from onemesh.cli.main import main


@pytest.fixture
def path_graph(tmp_path):
    (tmp_path / "path.graph").write_text("4 3\n2\n1 3\n2 4\n3\n")
    return str(tmp_path / "path.graph")


def test_it_reports_and_writes_the_labels(path_graph, tmp_path, capsys):
    assert main(["partition", path_graph, "--parts", "2", "--json", "-o", str(tmp_path / "labels")]) == 0
    facts = json.loads(capsys.readouterr().out)
    assert [facts[key] for key in ("edge_cut", "ghosts", "imbalance", "neighbours")] == [1, 2, 1, [1, 1]]
    assert (tmp_path / "labels").read_text() in ("0\n0\n1\n1\n", "1\n1\n0\n0\n")


def test_coordinates_serve_the_geometric_methods(path_graph, tmp_path, capsys):
    (tmp_path / "xy").write_text("0 0\n9 0\n1 1\n8 1\n")
    assert (
        main(["partition", path_graph, "-k", "2", "--method", "rcb", "--coordinates", str(tmp_path / "xy")])
        == 0
    )
    assert "edge cut    3" in capsys.readouterr().out


def test_a_mesh_is_drawn_with_a_colour_for_each_part(tmp_path):
    points = np.indices((7, 2)).reshape(2, -1).T * 1.0
    quads = [[2 * i, 2 * i + 2, 2 * i + 3, 2 * i + 1] for i in range(6)]
    meshio.write(tmp_path / "strip.vtu", meshio.Mesh(points, [("quad", quads)]))
    assert (
        main(["partition", str(tmp_path / "strip.vtu"), "-k", "3", "--picture", str(tmp_path / "a.png")]) == 0
    )
    pixels = (imread(tmp_path / "a.png")[::4, ::4, :3] * 255) @ [65536, 256, 1]
    assert (np.unique(pixels, return_counts=True)[1] > 1000).sum() == 1 + 3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--parts", "5"], "cannot split 4 vertices into 5 parts"),
        (["--parts", "2", "--picture", "a.png"], "needs coordinates"),
        (["--parts", "2", "-o", None], "would overwrite an input"),
    ],
)
def test_bad_input_ends_with_one_line(path_graph, capsys, options, message):
    assert main(["partition", path_graph, *(option or path_graph for option in options)]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line and path_graph in line

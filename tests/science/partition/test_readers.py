import bz2
import gzip
import io
import tarfile

import meshio
import numpy as np
import pytest
import scipy.io
import scipy.sparse as sp

from onemesh.errors import InputError
from onemesh.science.partition.readers import read_graph, read_matrix

BANNER = "%%MatrixMarket matrix coordinate real general\n"
SYMMETRIC = BANNER.replace("general", "symmetric")
GMSH = """$MeshFormat
2.2 0 8
$EndMeshFormat
$Nodes
6
1 0 0 0
2 1 0 0
3 1 1 0
4 0 1 0
5 2 0 0
6 2 1 0
$EndNodes
$Elements
4
1 1 2 0 1 1 2
2 2 2 0 1 1 2 3
3 2 2 0 1 1 3 4
4 3 2 0 1 2 5 6 3
$EndElements
"""
# One surface has a physical group, and the other has none.
GMSH_41 = """$MeshFormat
4.1 0 8
$EndMeshFormat
$Entities
0 0 2 0
1 0 0 0 1 1 0 1 7 0
2 1 0 0 2 1 0 0 0
$EndEntities
$Nodes
1 6 1 6
2 1 0 6
1\n2\n3\n4\n5\n6
0 0 0\n1 0 0\n1 1 0\n0 1 0\n2 0 0\n2 1 0
$EndNodes
$Elements
2 3 1 3
2 1 2 2
1 1 2 3
2 1 3 4
2 2 3 1
3 2 5 6 3
$EndElements
"""
GMSH_40 = (
    GMSH[: GMSH.index("$Elements")].replace("2.2", "4").replace("\n6\n", "\n1 6\n1 2 0 6\n")
    + "$Elements\n2 3\n1 2 2 2\n1 1 2 3\n2 1 3 4\n2 2 3 1\n3 2 5 6 3\n$EndElements\n"
)
VTK = """# vtk DataFile Version 3.0

ASCII
DATASET UNSTRUCTURED_GRID
POINTS 6 double
0 0 0 1 0 0 1 1 0 0 1 0 2 0 0 2 1 0
CELLS 3 13
3 0 1 2
3 0 2 3
4 1 4 5 2
CELL_TYPES 3
5 5 9
"""


@pytest.fixture
def saved(tmp_path):
    def save(name, content):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return save


def untidy(text, comment="%"):
    first, *rest = text.swapcase().splitlines()
    return "\ufeff" + "\r\n".join([first, *(f"\r\n{comment} note\r\n  {line}\t" for line in rest), "", ""])


@pytest.mark.parametrize("dense", [False, True])
@pytest.mark.parametrize(
    ("field", "symmetry"),
    [
        *[(f, s) for f in ("real", "integer", "complex") for s in ("general", "symmetric", "skew-symmetric")],
        ("complex", "hermitian"),
        ("pattern", "general"),
        ("pattern", "symmetric"),
    ],
)
def test_matrices_are_read_as_scipy_writes_them(saved, field, symmetry, dense):
    rng = np.random.default_rng(0)
    a = rng.integers(-9, 9, (5, 5)) * (rng.random((5, 5)) < 0.5)
    a = {"real": a / 7, "complex": a / 7 + 1j * a.T**2}.get(field, a)
    a = {"general": a[:4], "symmetric": a + a.T, "skew-symmetric": a - a.T, "hermitian": a + a.conj().T}[
        symmetry
    ]
    a = 1 * (a != 0) if field == "pattern" else a
    written = io.BytesIO()
    source = a if dense and field != "pattern" else sp.coo_array(a)
    scipy.io.mmwrite(written, source, field=field, symmetry=symmetry)
    text = written.getvalue()
    for content in (text, untidy(text.decode()), gzip.compress(text), bz2.compress(text)):
        assert np.array_equal(read_matrix(saved("a.mtx", content)).toarray(), a)


def test_an_archive_of_the_suitesparse_collection(saved, tmp_path):
    with tarfile.open(tmp_path / "a.tar.gz", "w:gz") as archive:
        archive.add(saved("b", BANNER + "1 1 0\n"), "a/a_b.mtx")
        archive.add(saved("a", BANNER + "2 2 1\n1 2 5\n"), "a/a.mtx")
    assert read_matrix(tmp_path / "a.tar.gz").toarray().tolist() == [[0, 5], [0, 0]]
    assert read_graph(tmp_path / "a.tar.gz").size == 2


def test_upper_triangles_repeats_and_fortran_exponents(saved):
    matrix = read_matrix(saved("a", SYMMETRIC + "2 2 3\n1 2 1.5D+1\n2 2 1\n2 2 +2"))
    assert matrix.toarray().tolist() == [[0, 15], [15, 3]]
    assert read_matrix(saved("a", BANNER + "2 3 0\n")).shape == (2, 3)


@pytest.mark.parametrize("form", ["", "0", "1", "10", "011", "100", "101", "110 1", "111 2", "010 3"])
def test_every_metis_format(saved, form):
    code, constraints = (*map(int, form.split()), 0, 0)[:2]
    count = code // 10 % 10 * max(constraints, 1)
    edges = np.array([[0, 0, 4, 2, 0], [0] * 5, [4, 0, 0, 7, 0], [2, 0, 7, 0, 0], [0] * 5])
    edges, weights = edges if code % 10 else 1 * (edges > 0), np.arange(5 * count).reshape(5, count)
    text = f"% a triangle, and two vertices alone\n5 3 {form}\n"
    for row, own in zip(edges, weights):
        links = [x for j in row.nonzero()[0] for x in (j + 1, row[j])[: 1 + code % 10]]
        text += " ".join(map(str, [9] * (code // 100) + own.tolist() + links)) + "\n"
    for content in (text, untidy(text), gzip.compress(text.encode())):
        graph = read_graph(saved("a.graph", content))
        assert np.array_equal(graph.adjacency.toarray(), edges)
        assert np.array_equal(graph.weights, weights) if count else graph.weights is None


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.msh", GMSH_41),
        ("a.msh", GMSH_40),
        ("a", untidy(GMSH, "#")),
        ("a.vtk.gz", gzip.compress(untidy(VTK, "#").encode())),
    ],
    ids=["gmsh 4.1", "gmsh 4.0", "untidy gmsh", "untidy vtk"],
)
def test_cells_of_the_top_dimension_are_joined_by_faces(saved, name, content):
    graph = read_graph(saved(name, content))
    assert graph.adjacency.toarray().tolist() == [[0, 1, 1], [1, 0, 0], [1, 0, 0]]
    assert graph.points[2].tolist() == [1.5, 0.5, 0]


def test_midside_nodes_do_not_make_a_shared_edge_a_face(tmp_path):
    cells = [
        [0, 1, 2, 3, 10, 11, 12, 13, 14, 15],
        [0, 1, 2, 4, 10, 11, 12, 16, 17, 18],
        [0, 1, 5, 6, 10, *range(19, 24)],
    ]
    meshio.write(
        tmp_path / "a.vtu", meshio.Mesh(np.random.default_rng(0).random((24, 3)), [("tetra10", cells)])
    )
    assert read_graph(tmp_path / "a.vtu").adjacency.toarray().tolist() == [[0, 1, 0], [1, 0, 0], [0, 0, 0]]


@pytest.mark.parametrize("bom", [b"", b"\xef\xbb\xbf"])
@pytest.mark.parametrize("encoding", ["utf-8", "cp1252", "shift-jis"])
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.mtx", BANNER + "3 3 2\n1 2 1\n1 3 1\n"),
        ("a.graph", "3 2\n2 3\n1\n1\n"),
        ("a.msh", GMSH),
        ("a.vtk", VTK),
    ],
    ids=["mtx", "metis", "gmsh", "vtk"],
)
def test_comments_may_be_in_any_encoding(saved, name, text, encoding, bom):
    content = bom + f"{text}# 90° … 7\n".replace("\n", "\r\n").encode(encoding)
    assert read_graph(saved(name, content)).adjacency.toarray().tolist() == [[0, 1, 1], [1, 0, 0], [1, 0, 0]]


@pytest.mark.parametrize("file_format", ["gmsh22", "vtk"])
def test_a_binary_mesh_keeps_its_bytes(tmp_path, file_format):
    points, path = np.random.default_rng(0).random((300, 3)), tmp_path / "a"
    cells = np.arange(300).reshape(-1, 3)
    meshio.write(path, meshio.Mesh(points, [("triangle", cells)]), file_format, binary=True)
    assert np.array_equal(read_graph(path).points, points[cells].mean(1))


def test_gmsh_elements_may_differ_in_their_tags_and_follow_an_empty_comment(tmp_path):
    nodes = "$MeshFormat\n2.2 0 8\n$EndMeshFormat\n$Nodes\n4\n1 0 0 0\n2 1 0 0\n3 0 1 0\n4 1 1 0\n$EndNodes\n"
    elements = "$Elements\n3\n1 1 1 7 1 2\n2 2 2 1 1 1 2 3\n3 2 0 2 4 3\n$EndElements\n"
    (path := tmp_path / "a.msh").write_text(nodes + elements)
    assert read_graph(path).adjacency.toarray().tolist() == [[0, 1], [1, 0]]
    meshio.write(path, meshio.Mesh(np.eye(3), [("triangle", [[0, 1, 2]])]), "gmsh22", binary=True)
    path.write_bytes(b"$Comments\n$EndComments\n\n" + path.read_bytes())
    assert len(read_graph(path).points) == 1


def test_a_matrix_may_end_in_a_space(saved):
    assert read_matrix(saved("a.mtx", BANNER + "1 1 1\n1 1 2 ")).toarray().tolist() == [[2]]


FAULTS = [
    ("a.mtx", "", "empty"),
    ("a.mtx", "2 2 1\n1 1 1\n", "line 1: expected the banner"),
    ("a.mtx", BANNER.replace("real", "octonion"), "line 1: the banner has 'octonion'"),
    ("a.mtx", BANNER + "-2 2 1\n", "line 2: expected the header"),
    ("a.mtx", BANNER + "2 2 2\n1 1 1\n\n3 1 1\n", "line 5: row index 3 is out of range"),
    ("a.mtx", BANNER + "2 2 1\n1 0 1\n", "line 3: column index 0 is out of range"),
    ("a.mtx", BANNER + "2 2 1\n1.5 1 1\n", "line 3: row index 1.5"),
    ("a.mtx", BANNER + "2 2 2\n1 1 1\n", "promises 2 entries, but the file ends after 1"),
    ("a.mtx", BANNER + "2 2 2\n1 1 1\n2 2", "line 4: an entry needs 3"),
    ("a.mtx", BANNER + "2 2 1\n1 1 1\n2 2 1\n", "line 4: there are more entries"),
    ("a.mtx", BANNER + "2 2 1\n1 1 1,5\n", "line 3: '1,5' is not a number"),
    ("a.mtx", BANNER + "2000000000 2000000000 1\n1 1 1\n", "line 2: .* too large"),
    ("a.mtx", BANNER + "2000000000 2 99999999999999\n1 1 1\n", "ends after 1"),
    ("a.mtx", BANNER.replace("coordinate", "array") + "900000 900000\n1\n", "ends after 1"),
    ("a.mtx", SYMMETRIC + "2 3 0\n", "must be square"),
    ("a.mtx", SYMMETRIC + "2 2 2\n2 1 1\n1 2 1\n", "line 4: .* both triangles"),
    ("a.mtx", BANNER.replace("general", "skew-symmetric") + "2 2 1\n1 1 1\n", "on its diagonal"),
    ("a.mtx.gz", gzip.compress((BANNER + "2 2 1\n1 1 1\n").encode())[:-12], "cut off or damaged"),
    ("a.graph", "3 2\n2\n1 4\n2\n", "line 3: neighbour 4 is out of range"),
    ("a.graph", "3 2\n2\n1 3\n1\n", "line 3: the graph is not symmetric: neighbour 3"),
    ("a.graph", "2 1 1\n2 5\n1 6\n", "line 2: .* another weight"),
    ("a.graph", "3 2\n2\n1 3\n", "promises 3 vertices, but the file ends after 2"),
    ("a.graph", "3 5\n2\n1 3\n2\n", "promises 5 edges, but the file has 2"),
    ("a.graph", "99999999999999 1\n2\n1\n", "ends after 2"),
    ("a.graph", "2 1 10 99999999999\n1 2\n1 1\n", "line 2: expected 99999999999"),
    ("a.graph", "2 1\n2\n1\n1\n", "line 4: there are more vertices"),
    ("a.graph", "2 1\n1\n2\n", "line 2: vertex 1 lists itself"),
    ("a.graph", "2 2\n2 2\n1 1\n", "line 2: neighbour 2 is listed twice"),
    ("a.graph", "2 1 7\n2\n1\n", "line 1: fmt is 7"),
    ("a.graph", "2 1\n2\n1.0\n", "line 3: expected whole numbers"),
    ("a.graph", b"\x89PNG\r\n\x1a\n\0\0", "line 1: expected the header"),
    ("a.msh", GMSH[:-20], "cut off"),
    ("a.msh", GMSH.replace("1 3 4\n", "1 3 0\n"), "out of range"),
    ("a.msh", GMSH.replace("$Nodes\n6", "$Nodes\n9999999999"), "malformed"),
    ("a.vtk", VTK.replace("3 0 2 3", "3 0 2 8"), "triangle 2 has a node out of range"),
    ("a.vtk", VTK[:-4], "cut off"),
    ("a.msh", GMSH.replace("$Elements\n4", "$Elements\n3"), "promises 3 elements, but has 4"),
    ("a.msh", GMSH.replace("1 3 4\n", "1 3\n"), "element 3 has 2 nodes"),
]


@pytest.mark.parametrize(("name", "content", "message"), FAULTS, ids=[fault[2] for fault in FAULTS])
def test_a_fault_gets_one_line(saved, name, content, message):
    with pytest.raises(InputError, match=message) as caught:
        read_graph(saved(name, content))
    assert name in str(caught.value) and "\n" not in str(caught.value)


def test_a_compressed_file_is_not_unpacked_without_limit(tmp_path, monkeypatch):
    monkeypatch.setattr("onemesh.science.partition.readers.text._ALWAYS_UNPACKED", 1 << 20)
    header = b"%%MatrixMarket matrix coordinate real general\n4 4 1\n"
    (tmp_path / "a.mtx.gz").write_bytes(gzip.compress(header + b" " * (8 << 20)))
    with pytest.raises(InputError, match="unpack it first"):
        read_matrix(tmp_path / "a.mtx.gz")

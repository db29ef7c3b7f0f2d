from xml.etree.ElementTree import parse

import numpy as np
import pytest
import torch

import onemesh as om

xml = pytest.importorskip("vtkmodules.vtkIOXML")
from vtkmodules.util.numpy_support import vtk_to_numpy  # noqa: E402


def read(path):
    """By time and name, as VTK's own readers give them."""
    found = {}
    for entry in parse(path).iter("DataSet"):
        is_grid = entry.get("file").endswith("pvti")
        reader = xml.vtkXMLPImageDataReader() if is_grid else xml.vtkXMLPPolyDataReader()
        reader.SetFileName(str(path.parent / entry.get("file")))
        reader.Update()
        found[float(entry.get("timestep")), entry.get("name")] = reader.GetOutput()
    return found


def cells(image, name, shape):
    rows = vtk_to_numpy(image.GetCellData().GetArray(name)).reshape(*shape[::-1], -1)
    return torch.tensor(rows).permute(-1, *reversed(range(len(shape))))


@pytest.mark.parametrize("shape", [(7,), (1, 5), (5, 4, 3)])
def test_vtk_reads_the_grids_back(make_mesh, tmp_path, shape):
    mesh, u = make_mesh((2, 2)), torch.randn(shape, dtype=torch.float64)
    series = om.TimeSeries(tmp_path / "a b", spacing=0.5, origin=[2] * len(shape))
    layouts = [[om.Shard(0), om.Shard(-1)], [om.Replicate(), om.Shard(0)], None]
    for time, placements in enumerate(layouts):
        x = om.distribute_tensor(u, mesh, placements) + time if placements else u + time
        series.write(time / 4, u=x, hot=x > 1, flow=(x, 2 * u), wave=x * 1j)
    found = read(tmp_path / "a b.pvd")
    assert list(found) == [(0, "grid"), (0.25, "grid"), (0.5, "grid")]
    for time, image in enumerate(found.values()):
        assert image.GetBounds()[:2] == (1.75, 1.75 + shape[0] / 2)
        assert torch.equal(cells(image, "u", shape)[0], u + time)
        assert torch.equal(cells(image, "hot", shape)[0].bool(), u + time > 1)
        assert torch.equal(cells(image, "flow", shape), torch.stack([u + time, 2 * u, 0 * u]))
        assert torch.equal(cells(image, "wave", shape)[1], u + time)


@pytest.mark.parametrize("count", [2, 40])
def test_vtk_reads_the_particles_back(mesh, tmp_path, count):
    x, v = np.random.default_rng(0).random((2, count, 2))
    atoms = om.Particles(x, mesh, 1, 0.1, fields={"v": v, "kind": np.arange(count) % 3})
    om.TimeSeries(tmp_path / "run.pvd").write(1, atoms=atoms, u=torch.ones(3))
    data = read(tmp_path / "run.pvd")[1, "atoms"]
    order = vtk_to_numpy(data.GetPointData().GetArray("id")).argsort()
    assert data.GetNumberOfVerts() == count
    assert np.array_equal(vtk_to_numpy(data.GetPoints().GetData())[order], np.pad(x, [(0, 0), (0, 1)]))
    assert np.array_equal(vtk_to_numpy(data.GetPointData().GetArray("v"))[order], v)
    assert np.array_equal(vtk_to_numpy(data.GetPointData().GetArray("kind"))[order], np.arange(count) % 3)


def test_a_run_that_goes_back_in_time_replaces_what_came_later(tmp_path):
    for times in ([0, 1, 2, 3], [2, 2.5]):
        series = om.TimeSeries(tmp_path / "run")
        for time in times:
            series.write(time, u=torch.full((2,), time + len(times)))
    found = {
        time: cells(image, "u", (2,))[0, 0].item() for (time, _), image in read(tmp_path / "run.pvd").items()
    }
    assert found == {0: 4, 1: 5, 2: 4, 2.5: 4.5}
    with pytest.raises(ValueError, match="one shape"):
        series.write(3, u=torch.ones(2), v=torch.ones(3))

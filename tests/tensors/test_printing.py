import pytest
import torch

import onemesh as om


def test_the_layout_is_drawn_in_a_terminal(make_mesh, capsys):
    om.show_layout(om.zeros(5, 4, device_mesh=make_mesh((2, 2)), placements=[om.Shard(0), om.Shard(1)]))
    title, _, header, _, _, _, last, _ = capsys.readouterr().out.splitlines()
    assert title == "(5, 4) float32 as [Shard(0), Shard(1)] on mesh (2, 2)"
    assert [cell.strip() for cell in header.split("│")[2:4]] == ["dim 1 [0:2]", "dim 1 [2:4]"]
    assert [cell.strip() for cell in last.split("│")[1:4]] == ["dim 0 [3:5]", "worker 2", "worker 3"]


def test_the_layout_is_html_in_jupyter(mesh, monkeypatch):
    ipython = pytest.importorskip("IPython")
    shown = []
    monkeypatch.setattr(ipython, "get_ipython", lambda: type("Shell", (), {"kernel": None}))
    monkeypatch.setattr("IPython.display.display", shown.append)
    total = om.ones(6, device_mesh=mesh, placements=[om.Shard(0)]).sum()
    om.show_layout(total)
    assert ">workers 0, 1, 2</td>" in shown[0]._repr_html_()
    assert total.placements == (om.Partial(),)


def test_a_plain_tensor_has_no_layout():
    with pytest.raises(TypeError, match="takes an onemesh tensor"):
        om.show_layout(torch.zeros(2))

import psutil
import pytest
import torch

import onemesh as om
from onemesh.collectives.calibration.file import Calibration
from onemesh.collectives.schedules.group import locate
from onemesh.errors import InputError
from onemesh.planner.cards import CARDS
from onemesh.planner.dry_run import Job
from onemesh.planner.links import Links
from onemesh.planner.search import Planner
from onemesh.runtime.controller import api
from tests.planner.steps import Handwritten, loss_in, mixture, sizes_of

CARD = CARDS["a100-80gb"]
TOKENS = torch.ones(32, 2048, dtype=torch.long)


def wide(layers=8, width=4096):
    with torch.device("meta"):
        return Handwritten(layers, width)


def planned(model, **options):
    options = {"device": CARD.name, "devices_per_host": 4, **options}
    return om.plan(model, loss_in(torch.bfloat16), TOKENS, **options)


def one(kinds, model=None, microbatch=1, **options):
    return planned(model or wide(), mesh=sizes_of(kinds), microbatch=microbatch, **options).candidates[0]


def test_planning_starts_no_worker(monkeypatch):
    monkeypatch.setattr(api, "_pool", None)
    before = psutil.Process().children(recursive=True)
    one("dp=2,tp=2")
    assert api._pool is None and set(psutil.Process().children(recursive=True)) <= set(before)


def test_the_generator_and_the_models_values_stay_as_they_were():
    model, state = Handwritten(1), torch.get_rng_state()
    before = [p.clone() for p in model.parameters()]
    one("dp=4", model)
    assert torch.equal(torch.get_rng_state(), state)
    assert all(torch.equal(p, old) and p.grad is None for p, old in zip(model.parameters(), before))


def test_large_products_take_the_time_of_their_arithmetic():
    model = wide(width=16384)
    flops = 6 * sum(p.numel() for p in model.blocks.parameters()) * TOKENS.numel() / 4
    seconds = one("dp=4", model, microbatch=8).time["compute"]
    assert 1 < seconds / (flops / CARD.flops / CARD.product_efficiency) < 1.15


def test_a_pipeline_has_the_textbooks_bubble():
    candidate = one("pp=4", microbatch=4)
    assert candidate.time["bubble"] / candidate.seconds == pytest.approx(3 / (8 + 3), abs=0.04)


def test_gathers_hide_behind_compute_until_the_network_is_slow():
    fast, slow = (one("fsdp=8", microbatch=4, hosts=2, network=rate) for rate in ("1600Gb/s", "10Gb/s"))
    assert fast.time["communication"] < 0.1 * fast.seconds
    # A ring leaves each host once, and carries an eighth of all that is sent.
    assert slow.seconds == pytest.approx(slow.bytes_moved / 8 / 1.25e9, rel=0.5)


@pytest.mark.parametrize("kinds", ["fsdp=4,tp=2", "pp=2,dp=4"])
def test_few_layers_replicas_and_rows_stand_for_all(kinds):
    links = Links(locate(["host"] * 8, None), Calibration(), CARD, None)
    job = Job(loss_in(torch.bfloat16), TOKENS, len(TOKENS), torch.optim.AdamW)
    short, whole = (Planner(wide(), job, CARD, links, shortcuts) for shortcuts in (True, False))
    [found] = (c for c in short.predict(sizes_of(kinds), None).candidates if c.microbatch == 4)
    [expected] = whole.predict(sizes_of(kinds), 4).candidates
    assert found.bytes_moved == expected.bytes_moved
    assert found.seconds == pytest.approx(expected.seconds, rel=0.03)
    assert found.peak_bytes == pytest.approx(expected.peak_bytes, rel=0.1)


def test_a_search_shards_what_does_not_fit_and_prints_the_mesh():
    prediction = planned(wide(96), devices_per_host=2, hosts=2)
    best = prediction.candidates[0]
    fitting = [c.seconds for c in prediction.candidates if c.fits]
    assert best.fits and best.seconds == min(fitting) and best.peak_bytes <= prediction.usable_bytes
    assert not any(c.fits for c in prediction.candidates if c.mesh == {"dp": 4})
    shape, names = tuple(best.mesh.values()), str(tuple(best.mesh)).replace("'", '"')
    assert f'mesh = om.init_device_mesh("cuda", {shape}, {names})' in str(prediction)


def test_if_nothing_fits_it_says_what_would_help():
    text = str(planned(wide(16, 16384), mesh={"fsdp": 4}))
    assert "Nothing here fits" in text and "devices or more" in text and "init_device_mesh" not in text


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (lambda model, rows: model(rows).expand(2), "one loss"),
        (lambda model, rows: (x := model.embedding(rows))[x > 0].sum(), "depends on values"),
    ],
)
def test_steps_that_cannot_be_planned(step, message):
    with pytest.raises(InputError, match=message):
        om.plan(wide(1), step, TOKENS, device="cpu", devices_per_host=2, mesh={"dp": 2})


def test_a_value_that_is_read_is_noted():
    def step(model, rows):
        return (loss := model(rows)) / loss.item() / model.head.bias.tolist()[0]

    prediction = om.plan(wide(1), step, TOKENS, device="cpu", devices_per_host=1, microbatch=32)
    assert f"read at {__file__}" in str(prediction)


def test_the_search_splits_experts_where_the_network_is_slow_and_tries_cp():
    with torch.device("meta"):
        model = mixture(2, inside=8192)
    batch = torch.ones(4, 256, dtype=torch.int64)
    prediction = om.plan(model, loss_in(), batch, device="cpu", hosts=4, devices_per_host=1, network="1Gb/s")
    assert "ep" in prediction.candidates[0].mesh
    assert any("cp" in candidate.mesh for candidate in prediction.candidates)

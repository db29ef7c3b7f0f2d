import math
import random
from statistics import median

import pytest

from onemesh.collectives.calibration.nccl_fit import fit_nccl
from onemesh.collectives.calibration.nccl_log import read_nccl_log
from onemesh.collectives.calibration.sample import Sample
from onemesh.errors import InputError
from tests.clusters import PUBLIC, nccl_log, needs_public_files, table, write

LOG = nccl_log(2, 2, {8: 20.5, 1 << 20: 100.0})
SIZES = [8 << shift for shift in range(0, 29, 2)]


def samples(nodes, gpus, seconds):
    hosts = tuple(f"n{rank // gpus}" for rank in range(nodes * gpus))
    return [Sample("all_reduce", None, hosts, size, time) for size, time in seconds.items()]


def median_error(predict, found):
    shapes = [(s.collective, len(set(s.hosts)), len(s.hosts), s.nbytes) for s in found]
    return median(abs(min(predict(*shape).values()) / s.seconds - 1) for shape, s in zip(shapes, found))


@pytest.mark.parametrize(
    "text",
    [
        LOG,
        LOG.replace("\n", "\r\n").upper(),
        "".join(f"[1,0]<stdout>:{line}\n" for line in LOG.splitlines()),
        LOG.replace("\n  8 ", "\nn0:7:7 [0] NCCL INFO comm 0x1 rank 0 nranks 4\n  8 "),
        nccl_log(2, 2, {8: 20.5, 1 << 20: 100.0}, program=None).replace(" root ", " ").replace(" -1 ", " "),
    ],
    ids=["plain", "crlf and upper case", "mpirun's tags", "debug lines", "old columns"],
)
def test_logs_old_and_new_read_alike(tmp_path, text):
    found = read_nccl_log(write(tmp_path, text))
    assert [(s.collective, s.hosts, s.nbytes) for s in found] == [
        ("all_reduce", ("n0", "n0", "n1", "n1"), size) for size in (8, 1 << 20)
    ]
    assert [s.seconds for s in found] == pytest.approx([20.5e-6, 100e-6])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (LOG[: LOG.index("100.00") + 3], "line 9: the row lacks its time"),
        (LOG[LOG.index("#  size") :], "line 1: the lines '# Rank"),
        (nccl_log(1, 1, {8: 5.0}), "no row times a known collective on 2 or more ranks"),
        ("SwitchName=a Nodes=b", "there is no table of times"),
    ],
    ids=["cut off", "no ranks", "one rank", "not a log"],
)
def test_a_bad_log_is_refused_with_the_cause(tmp_path, text, message):
    with pytest.raises(InputError, match=f"file: {message}"):
        read_nccl_log(write(tmp_path, text))


def made_up_machine(nodes, gpus, size, nvlink, nic, hop):
    """Rings and trees by the textbook, each with a quick, narrow protocol and a slow, wide one."""
    ranks, times = nodes * gpus, []
    for start, local, remote, share in ((7e-6, 0.7e-6, hop, 0.2), (16e-6, 2.5e-6, 3 * hop, 1)):
        bus = share * (nvlink if nodes == 1 else min(nvlink, nic))
        steps = 2 * (ranks - nodes) * local + 2 * (nodes - 1) * remote
        times.append(start + steps + 2 * (ranks - 1) / ranks * size / bus)
        steps = 2 * (gpus - 1) * local + 2 * math.log2(nodes) * remote
        times.append(start + steps + 2 * size / (0.8 * bus))
    return min(times)


@pytest.mark.parametrize(
    ("gpus", "hardware"), [(4, (300e9, 90e9, 5e-6)), (8, (230e9, 45e9, 15e-6)), (8, (20e9, 11e9, 3e-6))]
)
def test_1_2_and_4_nodes_predict_8_to_32_on_a_made_up_machine(gpus, hardware):
    noise = random.Random(0)

    def run(nodes):
        times = {size: made_up_machine(nodes, gpus, size, *hardware) for size in SIZES}
        return samples(
            nodes, gpus, {size: time * noise.lognormvariate(0, 0.04) for size, time in times.items()}
        )

    fit = fit_nccl(run(1) + run(2) + run(4))["all_reduce"]
    assert max(median_error(fit.predict, run(nodes)) for nodes in (8, 16, 32)) < 0.2
    small, large = (fit.predict("all_reduce", 32, 32 * gpus, size) for size in (8, 8 << 30))
    assert small["tree"] < small["ring"] and large["ring"] < large["tree"]


@needs_public_files
class TestPublicLogs:
    @pytest.mark.parametrize("name", sorted({row["file"] for row in table("nccl-tests/EXPECTED.tsv")}))
    def test_a_log_reads_as_expected_and_fits_within_10_percent(self, name, tmp_path):
        # Under another name, so that only the content can tell the collective.
        found = read_nccl_log(write(tmp_path, (PUBLIC / "nccl-tests" / name).read_bytes()))
        rows = {row["collective"]: row for row in table("nccl-tests/EXPECTED.tsv") if row["file"] == name}
        for collective, fit in fit_nccl(found).items():
            row, mine = (
                rows.pop(collective.replace("_", "")),
                [s for s in found if s.collective == collective],
            )
            last = [float(row[key]) for key in ("nodes", "ranks", "max_bytes", "us_at_max")]
            assert [*fit.points[-1][:3], fit.points[-1][3] * 1e6] == pytest.approx(last)
            assert len(fit.points) == int(row["nonzero_rows"])
            assert median_error(fit.model, mine) < 0.1
        assert not rows

    @pytest.mark.parametrize(("system", "fitted", "predicted"), [("Alps", (1, 2), 4), ("Polaris", (2,), 8)])
    def test_small_runs_predict_a_larger_one_within_20_percent(self, system, fitted, predicted):
        def run(nodes):
            rows = table("nccl-tests/published-times.tsv")
            mine = [row for row in rows if row["system"].startswith(system) and int(row["nodes"]) == nodes]
            return samples(nodes, 4, {int(row["bytes"]): float(row["all_reduce_us"]) * 1e-6 for row in mine})

        fit = fit_nccl([sample for nodes in fitted for sample in run(nodes)])["all_reduce"]
        assert median_error(fit.predict, run(predicted)) < 0.2


def test_the_time_to_launch_is_not_taken_for_the_collectives(tmp_path):
    lines = [
        "# Collective test starting: all_reduce_perf",
        *(f"#  Rank  {r} Group  0 Pid 7 on node{r} device  0 [0x07] A100" for r in range(2)),
        "#  size  count  type  redop  root  cputime  algbw  busbw #wrong  cputime  algbw  busbw #wrong",
        "      8      2 float    sum    -1     4.10   0.00   0.00      0     4.00   0.00   0.00      0",
        "2000000 500000 float    sum    -1     4.20  10.00  10.00      0     4.10  10.00  10.00      0",
    ]
    (tmp_path / "log").write_text("\n".join(lines))
    assert [sample.seconds for sample in read_nccl_log(tmp_path / "log")] == pytest.approx([200e-6])

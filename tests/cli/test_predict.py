import pytest

from onemesh.cli.main import main
from tests.clusters import NCCL_XML, OWN_FORMAT, ROCM_SMI, SLURM_CONF, json_of, refusal, write


def test_the_cheapest_candidate_is_chosen(capsys):
    result = json_of(
        capsys, "predict", "all_reduce", "--size", "64MiB", "--hosts", 8, "--devices-per-host", 4
    )
    assert (result["ranks"], result["bytes"]) == (32, 64 << 20) and len(result["candidates"]) == 6
    assert (
        result["seconds"] == result["candidates"][result["algorithm"]] == min(result["candidates"].values())
    )


def test_it_says_why(capsys):
    assert main(["predict", "AllReduce", "--size", "8", "--hosts", "256"]) == 0
    assert "tree is chosen: it waits for fewer messages in a row" in capsys.readouterr().out


def test_a_named_algorithm_is_played_on_the_stated_links(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("ONEMESH_TOPOLOGY", write(tmp_path, OWN_FORMAT))
    result = json_of(capsys, "predict", "all_reduce", "--size", "16MiB", "--algorithm", "ring", "--simulate")
    assert (
        result["uplinks"]
        == result["simulation"]["uplinks"]
        == {"left": [24 << 20] * 2, "right": [24 << 20] * 2}
    )
    assert [result["seconds"], result["simulation"]["seconds"]] == pytest.approx(
        [(24 << 20) / 50e6] * 2, rel=0.1
    )


def test_ranks_come_from_gpus_or_slots(tmp_path, capsys):
    def ranks(*texts):
        options = [
            word for i, text in enumerate(texts) for word in ("--topology", write(tmp_path, text, str(i)))
        ]
        return json_of(capsys, "predict", "all_gather", *options)["ranks"]

    assert [ranks(SLURM_CONF), ranks(SLURM_CONF, NCCL_XML), ranks("a:3\nb:2")] == [4, 8, 5]


@pytest.mark.parametrize("collective", ["all_reduce", "broadcast", "all_to_all", "barrier"])
def test_one_rank_and_no_bytes_have_a_price(capsys, collective):
    assert main(["predict", collective, "--size", "0", "--hosts", "1"]) == 0
    assert "on 1 rank" in capsys.readouterr().out


def test_10000_hosts_are_priced_without_listing_messages(tmp_path, capsys):
    racks = "".join(f"SwitchName=r{i} Nodes=n[{i * 40}-{i * 40 + 39}]\n" for i in range(250))
    conf = write(tmp_path, racks + "SwitchName=top Switches=r[0-249]")
    assert len(json_of(capsys, "topo", conf)["hosts"]) == 10_000
    assert len(json_of(capsys, "predict", "all_reduce", "--topology", conf)["uplinks"]) == 250


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["all_sum"], "'all_sum' is not a collective"),
        (["reduce", "--size", "big"], "'big' is not a size"),
        (["reduce", "--hosts", "0"], "not a whole number from 1"),
        (["reduce", "--hosts", "999999999"], "past the limit"),
        (["reduce", "--hosts", "5", "--topology", SLURM_CONF], "the topology has only 4"),
        (["reduce", "--topology", NCCL_XML, "--topology", ROCM_SMI], "choose one with --devices-per-host"),
        (["reduce", "--calibration", SLURM_CONF], "line 2: bad JSON"),
        (["all_gather", "--algorithm", "tree"], "does not apply here"),
        (["reduce", "--hosts", "100", "--simulate"], "limit of 64 ranks"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_ends_with_one_line(tmp_path, capsys, options, message):
    words = [write(tmp_path, word, str(i)) if "\n" in word else word for i, word in enumerate(options)]
    assert message in refusal(capsys, "predict", *words)

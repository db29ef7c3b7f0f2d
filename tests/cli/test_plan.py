import json

import pytest

from onemesh.cli.main import main
from tests.clusters import json_of, refusal, write

LLAMA = {"model_type": "llama", "hidden_size": 1024, "intermediate_size": 4096, "num_attention_heads": 8}


@pytest.fixture
def words(tmp_path):
    config = write(tmp_path, json.dumps({**LLAMA, "num_hidden_layers": 8}), "config.json")
    cluster = ["--hosts", "2", "--devices-per-host", "4", "--device", "a100-80gb"]
    return ["plan", config, "--batch", "16", "--sequence", "2048", *cluster]


def test_one_mesh_with_and_without_recomputation(words, capsys):
    options = (*words, "--mesh", "dp=2,tp=2,pp=2", "--microbatch", 4)
    [kept], [recomputed] = (json_of(capsys, *options, *more)["candidates"] for more in ([], ["--recompute"]))
    assert (kept["mesh"], kept["microbatch"], kept["fits"]) == ({"dp": 2, "tp": 2, "pp": 2}, 4, True)
    assert recomputed["peak_bytes"] < kept["peak_bytes"] and recomputed["seconds"] > kept["seconds"]


def test_a_card_from_a_file(words, tmp_path, capsys):
    card = write(tmp_path, "onemesh_device: 1\nlike: a100-80gb\nmemory: 2GiB\n", "small.yaml")
    assert main([*words, "--mesh", "fsdp=8", "--device", card]) == 0
    text = capsys.readouterr().out
    assert text.startswith("Predictions, not measurements, for small.yaml") and "Nothing here fits" in text


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--device a100", "choose from cpu, "),
        ("--mesh dp=4", "4 workers, but the hosts have 8"),
        ("--mesh dp=4,xp=2", "'xp' is not a dimension"),
        ("--mesh dp", "write it as"),
        ("--mesh dp=8 --batch 12", "12 rows cannot be shared evenly by 8"),
        ("--mesh dp=4,tp=2 --microbatch 3", "4 rows cannot be cut evenly"),
        ("--microbatch 3", "16 rows cannot be cut evenly"),
        ("--mesh pp=16 --hosts 4", "only 11 layers"),
        ("--network fast", "fast"),
        ("--batch 0", "whole number"),
    ],
)
def test_bad_options(options, message, words, capsys):
    assert message in refusal(capsys, *words, *options.split())


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (None, "there is no file"),
        ("{", "cannot read the configuration"),
        ('{"model_type": "vit"}', "no language model"),
        ('{"model_type": "gpt2", "n_embd": 10, "n_head": 3}', "cannot"),
    ],
)
def test_bad_models(text, message, words, tmp_path, capsys):
    words[1] = write(tmp_path, text, "bad.json") if text else str(tmp_path / "missing.json")
    assert message in refusal(capsys, *words)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("memory: 80GiB", "begins with `onemesh_device: 1`"),
        ("onemesh_device: 2", "version 2 is not 1"),
        ("onemesh_device: 1\nmemory: 80GiB", "give teraflops, bandwidth, link"),
        ("onemesh_device: 1\nlike: h100-80gb\nteraflops: -1", "not a positive number"),
        ("onemesh_device: 1\nlike: h100-80gb\nspeed: 1", "'speed' is not one of"),
    ],
)
def test_bad_cards(text, message, words, tmp_path, capsys):
    assert message in refusal(capsys, *words, "--device", write(tmp_path, text))

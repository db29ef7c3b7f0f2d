"""Real models, unchanged. They are downloaded, so only `make test-models` runs these."""

import copy
import functools
import runpy
import subprocess
import sys

import pytest
import torch
import transformers as hf

import onemesh as om
from tests.compare import assert_same
from tests.parallel.models import check_step, mesh_of
from tests.processes import ROOT

pytestmark = pytest.mark.hub

CLASSES = {
    "distilbert/distilgpt2": hf.AutoModelForCausalLM,
    "HuggingFaceTB/SmolLM2-135M-Instruct": hf.AutoModelForCausalLM,
    "google-t5/t5-small": hf.AutoModelForSeq2SeqLM,
    "google/vit-base-patch16-224": hf.AutoModelForImageClassification,
}
KINDS = ["dp=2", "fsdp=2", "tp=2", "cp=2", "pp=2", "dp=2,tp=2", "pp=2,fsdp=2", "cp=2,tp=2"]
TEXTS = [
    "translate English to German: The house is wonderful and",
    "Many machines can share one long job, as long as",
]


@functools.lru_cache(maxsize=1)
def pretrained(name):
    return CLASSES[name].from_pretrained(name, dtype=torch.float32).eval()


def prompts(name):
    return torch.tensor([ids[:9] for ids in hf.AutoTokenizer.from_pretrained(name)(TEXTS)["input_ids"]])


@pytest.mark.parametrize("kinds", KINDS)
@pytest.mark.parametrize("name", CLASSES)
def test_one_step_and_generation(name, kinds, make_mesh):
    model = pretrained(name)
    model.zero_grad()
    if "vit" in name:
        batch = {"pixel_values": torch.randn(2, 3, 224, 224), "labels": torch.tensor([3, 900])}
    else:
        batch = dict.fromkeys(["input_ids", "labels"], prompts(name))
    ours, profile = check_step(model, batch, mesh_of(make_mesh, kinds))
    assert profile.fallbacks == []
    if "vit" not in name:
        ids = batch["input_ids"]
        options = {"attention_mask": torch.ones_like(ids), "max_new_tokens": 6, "do_sample": False}
        assert ours.generate(ids, **options).tolist() == model.generate(ids, **options).tolist()


def five_steps(model, batches):
    optimizer, losses = torch.optim.AdamW(model.parameters(), lr=1e-4), []
    for ids in batches:
        losses.append(model(ids, labels=ids).loss)
        losses[-1].backward()
        optimizer.step()
        optimizer.zero_grad()
    return losses


@functools.cache
def one_process_run():
    batches = torch.randint(50257, (5, 4, 16), generator=torch.Generator().manual_seed(0))
    return batches, [
        loss.detach() for loss in five_steps(copy.deepcopy(pretrained("distilbert/distilgpt2")), batches)
    ]


@pytest.mark.parametrize("kinds", ["dp=2", "dp=3", "dp=2,tp=2"])
def test_five_adamw_steps(kinds, make_mesh):
    pretrained("distilbert/distilgpt2").zero_grad()
    batches, expected = one_process_run()
    model = om.parallelize(copy.deepcopy(pretrained("distilbert/distilgpt2")), mesh_of(make_mesh, kinds))
    with om.strict():
        assert_same(five_steps(model, batches), expected, rtol=1e-4, atol=0)


@pytest.mark.gpu
def test_the_fine_tuning_example_ends_on_two_cards_as_it_does_on_cpus(monkeypatch, capsys):
    def last_loss(device):
        options = f"--device {device} --steps 3 --length 32".split()
        monkeypatch.setattr(sys, "argv", ["finetune_gpt2.py", str(ROOT / "README.md"), *options])
        return runpy.run_path(str(ROOT / "examples/finetune_gpt2.py"))["loss"].item()

    assert last_loss("cuda") == pytest.approx(last_loss("cpu"), rel=1e-4)


WATCHED_EXAMPLE = """
import resource, runpy, sys
import peft, torch, onemesh
from transformers import LlamaForCausalLM, Trainer

def train(trainer, usual=Trainer.train, **options):
    trainer.save_model("initial")
    return usual(trainer, **options)

Trainer.train, sys.argv = train, sys.argv[1:]
before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
trainer = runpy.run_path(sys.argv[0])["trainer"]
growth = 1024 * (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before)
torch.save((growth, trainer.args, trainer.train_dataset, trainer.state.log_history), "seen.pt")
"""


def test_the_lora_example_learns_as_one_process_does_and_never_holds_the_weights(tmp_path, monkeypatch):
    from peft import PeftModel
    from safetensors.torch import load_file

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
    example = [ROOT / "examples/finetune_lora.py", ROOT / "README.md", "--steps", "3", "--length", "32"]
    subprocess.run([sys.executable, "-c", WATCHED_EXAMPLE, *example], check=True)
    growth, arguments, rows, history = torch.load("seen.pt", weights_only=False)
    adapter = load_file("lora/adapter_model.safetensors")

    base = copy.deepcopy(pretrained("HuggingFaceTB/SmolLM2-135M-Instruct"))
    assert growth < sum(p.nbytes for p in base.parameters()) / 4
    model = PeftModel.from_pretrained(base, "initial", is_trainable=True, torch_device="cpu")
    trainer = hf.Trainer(model, arguments, train_dataset=rows)
    trainer.train()
    for ours, theirs in zip(history[:3], trainer.state.log_history[:3], strict=True):
        assert ours == pytest.approx(theirs, rel=1e-4)
    assert all(tensor.any() for tensor in adapter.values())

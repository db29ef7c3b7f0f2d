"""A training step, compiled whole on 2 workers, against one plain process that has both cores.

The step is forward, backward, clipping, fused AdamW and its schedule. Each gets a new batch, and its loss is read.
The first calls start from an empty cache of kernels. Dropout is off, so that the losses can be compared.
"""

import copy
import math
import os
import statistics
import tempfile

import torch
import transformers as hf
from harness import bound, medians, report

import onemesh as om

WAYS = ("ours", "plain", "torch.compile")


def stepper(model, compile_step, compile_model):
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.99**step)
    forward = compile_model(model)

    @compile_step
    def step(ids):
        loss = forward(input_ids=ids, labels=ids).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
        return loss.detach()

    return step


def as_it_is(thing):
    return thing


def compare(case, model, shape, steps, rounds, target, early=0):
    """Gives our step, and a batch for it. The `early` calls after the first are timed with it too."""
    torch.compiler.reset()  # Dynamo would take the last model's batch for a sign that sizes change.
    model.train().loss_type = (
        "ForCausalLM"  # Unset, it logs a warning, which would end torch.compile's graph.
    )
    mesh = om.init_device_mesh("cpu", (2,), ["dp"])
    functions = {
        "ours": stepper(om.parallelize(copy.deepcopy(model), mesh), om.compile, as_it_is),
        "plain": stepper(copy.deepcopy(model), as_it_is, as_it_is),
        "torch.compile": stepper(model, as_it_is, torch.compile),
    }
    batches = torch.randint(model.config.vocab_size, (1 + early + steps * (rounds + 1), *shape))
    losses = {way: [] for way in WAYS}

    def taking(way, count):
        def run():
            for _ in range(count):
                losses[way].append(functions[way](batches[len(losses[way])].clone()).item())
            om.synchronize()

        return run

    first = medians({way: taking(way, 1) for way in WAYS}, rounds=1, warmup=0)
    following = medians({way: taking(way, early) for way in WAYS}, rounds=1, warmup=0)
    seconds = medians({way: taking(way, steps) for way in WAYS}, rounds)
    for way in ("ours", "torch.compile"):
        if not all(
            math.isclose(a, b, rel_tol=1e-3) for a, b in zip(losses[way], losses["plain"], strict=True)
        ):
            raise SystemExit(f"The losses of {way} differ from the plain process's: {losses}")
    ours = seconds["ours"] / steps
    report(case, "one process", ours, seconds["plain"] / steps, target)
    report(case, "one process, torch.compile", ours, seconds["torch.compile"] / steps, None)
    report(f"{case}, the first call", "one process, torch.compile", first["ours"], first["torch.compile"], 1)
    if early:  # A graph of small ops is compiled again, with its products, once it has run often.
        totals = [first[way] + following[way] for way in ("ours", "torch.compile")]
        report(f"{case}, the first {1 + early} calls", "one process, torch.compile", *totals, 1)
    return functions["ours"], batches[0]


def controller(case, step, batch):
    profiles = []
    for _ in range(9):
        ids = batch.roll(len(profiles))
        with om.profile() as profile:
            step(ids)
        profiles.append(profile)
    commands = max(profile.commands for profile in profiles)
    milliseconds = statistics.median(profile.controller_seconds for profile in profiles) * 1e3
    bound(f"{case}, commands", str(commands), "at most 5", commands <= 5)
    bound(f"{case}, the controller's time", f"{milliseconds:.2f} ms", "at most 3 ms", milliseconds <= 3)


def main():
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
    llama = hf.LlamaForCausalLM(hf.LlamaConfig(vocab_size=128, use_cache=False, **sizes))
    compare("step of a 2-layer Llama of hidden size 32, 4x16, dp=2", llama, (4, 16), 20, 15, 1, early=39)
    options = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0, "use_cache": False}
    gpt2 = hf.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2", **options)
    case = "distilgpt2 step, 4x128, dp=2"
    controller(case, *compare(case, gpt2, (4, 128), 2, 7, 1.25))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as kernels:
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = kernels
        torch.manual_seed(0)
        main()

"""A distilgpt2 AdamW step of 4x128 tokens on 2 workers: `dp` against DDP, and `fsdp` against FSDP2, on Gloo.

Dropout is off, so that the losses can be compared. With a GPU, also a GPT-2 step beside eager PyTorch.
"""

import torch
from gloo_ranks import GlooRanks
from harness import medians, not_run, report

import onemesh as om


def distilgpt2():
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").eval()


def trainer(model, shape=(4, 128), rows=slice(None), device="cpu", autocast=None, **options):
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, **options)
    generator = torch.Generator().manual_seed(0)

    def step():
        ids = torch.randint(50257, shape, generator=generator)[rows].to(device)
        with autocast or torch.autocast("cpu", enabled=False):
            loss = model(ids, labels=ids, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step


def peer(kind):
    import torch.distributed as dist
    from torch.distributed.fsdp import fully_shard

    model = distilgpt2()
    if kind == "dp":
        model = torch.nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    else:
        mesh = dist.device_mesh.init_device_mesh("cpu", (2,))
        for module in (*model.transformer.h, model):
            fully_shard(module, mesh=mesh)
    step = trainer(model, rows=slice(2 * dist.get_rank(), 2 * dist.get_rank() + 2))

    def run():
        dist.all_reduce(loss := step())
        return loss.item() / 2

    return run


def finished(step, wait):
    def run():
        loss = step().item()
        wait()
        return loss

    return run


def compare(case, name, ours, theirs, rounds, target, tolerance):
    losses = {"ours": [], "theirs": []}
    contenders = {
        "ours": lambda: losses["ours"].append(ours()),
        "theirs": lambda: losses["theirs"].append(theirs()),
    }
    seconds = medians(contenders, rounds, warmup=2)
    torch.testing.assert_close(losses["ours"], losses["theirs"], rtol=tolerance, atol=0)
    report(case, name, seconds["ours"], seconds["theirs"], target)


def on_cpus():
    with GlooRanks(2) as ranks:
        for kind, name in (("dp", "DDP on Gloo"), ("fsdp", "FSDP2 on Gloo")):
            model = om.parallelize(distilgpt2(), om.init_device_mesh("cpu", (2,), [kind]))
            ours = finished(trainer(model), om.synchronize)
            compare(
                f"distilgpt2 step, 4x128 tokens, {kind}=2", name, ours, ranks.job(peer, kind), 7, 1.15, 1e-4
            )


def on_a_gpu():
    from transformers import GPT2Config, GPT2LMHeadModel

    def gpt2():
        torch.manual_seed(0)
        return GPT2LMHeadModel(GPT2Config()).eval()

    model = om.parallelize(gpt2(), om.init_device_mesh("cuda", (1,), ["dp"]))
    ours = trainer(model, (8, 1024), autocast=torch.autocast("cuda", torch.bfloat16), fused=True)
    eager = trainer(
        gpt2().cuda(), (8, 1024), device="cuda", autocast=torch.autocast("cuda", torch.bfloat16), fused=True
    )
    steps = finished(ours, om.synchronize), finished(eager, torch.cuda.synchronize)
    compare("GPT-2 step, 8x1024 tokens, bfloat16, 1 GPU", "eager PyTorch", *steps, 15, 0.9, 2e-2)


if __name__ == "__main__":
    on_cpus()
    if torch.cuda.is_available():
        on_a_gpu()
    else:
        not_run("a GPT-2 step against eager PyTorch (target 0.9×)", "it needs a GPU")

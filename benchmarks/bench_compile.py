"""`om.compile`: a chain of 100 small ops against DTensor's on 2 workers, and on a GPU, GPT-2 against torch.compile."""

import copy
import math
from importlib.util import find_spec

import torch
from gloo_ranks import GlooRanks
from harness import medians, not_run, report

import onemesh as om

CALLS = 50


def chain(x, y):
    for _ in range(25):
        x = (x * y + 0.5).tanh() - y
    return x


def operands():
    return torch.linspace(-1, 1, 64).view(8, 8), torch.linspace(0, 0.5, 64).view(8, 8)


def calls(function, x, y, read):
    """Each call takes the last one's result, and the end is read, so no work is left undone."""

    def run():
        z = x
        for _ in range(CALLS):
            z = function(z, y)
        return read(z)

    return run


def dtensor_chains():
    from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

    mesh = init_device_mesh("cpu", (2,))
    x, y = (distribute_tensor(tensor, mesh, [Shard(0)]) for tensor in operands())
    # Its own piece alone: DTensor is not charged for a collective.
    return calls(chain, x, y, lambda z: z.to_local().sum().item())


def checked(function, expected):
    def run():
        if not math.isclose(found := function(), expected, rel_tol=1e-4):
            raise SystemExit(f"{found} is not {expected}")

    return run


def small_ops():
    def top_half(z):
        return z.cpu()[:4].sum().item()

    expected = calls(chain, *operands(), top_half)()
    with GlooRanks(2) as ranks:
        mesh = om.init_device_mesh("cpu", (2,))
        x, y = (om.distribute_tensor(tensor, mesh, [om.Shard(0)]) for tensor in operands())
        contenders = {"ours": calls(om.compile(chain), x, y, top_half), "theirs": ranks.job(dtensor_chains)}
        seconds = medians({name: checked(run, expected) for name, run in contenders.items()}, rounds=21)
    case = "compiled chain of 100 small ops, 2 workers"
    report(case, "DTensor", seconds["ours"] / CALLS, seconds["theirs"] / CALLS, 2)


def gpt2_step(steps=10):
    import transformers as hf

    config = hf.GPT2Config(resid_pdrop=0, embd_pdrop=0, attn_pdrop=0, use_cache=False)
    model, ids = hf.GPT2LMHeadModel(config).to(torch.bfloat16), torch.randint(50257, (8, 1024))
    model.loss_type = "ForCausalLM"  # Unset, it logs a warning, which would end torch.compile's graph.
    mesh = om.init_device_mesh("cuda", (1,), ["dp"])
    losses = {}

    def trainer(name, model, compiled, ids):
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)

        def run():
            for _ in range(steps):
                loss = compiled(input_ids=ids, labels=ids).loss
                loss.backward()
                optimizer.step()
                optimizer.zero_grad()
            losses[name] = loss.item()
            (om if name == "ours" else torch.cuda).synchronize()

        return run

    ours, theirs = om.parallelize(copy.deepcopy(model), mesh), model.cuda()
    contenders = {
        "ours": trainer("ours", ours, om.compile(ours), om.distribute_tensor(ids, mesh)),
        "theirs": trainer("theirs", theirs, torch.compile(theirs), ids.cuda()),
    }
    seconds = medians(contenders, rounds=5)
    if not math.isclose(losses["ours"], losses["theirs"], rel_tol=2e-2):
        raise SystemExit(f"The losses differ: {losses}")
    case = "compiled GPT-2 step, 8x1024, bfloat16, 1 GPU"
    report(case, "torch.compile", seconds["ours"] / steps, seconds["theirs"] / steps, 0.95)


if __name__ == "__main__":
    small_ops()
    if torch.cuda.is_available() and find_spec("transformers"):
        gpt2_step()
    else:
        not_run(
            "a compiled GPT-2 step against `torch.compile` (target 0.95×)", "it needs a GPU and transformers"
        )

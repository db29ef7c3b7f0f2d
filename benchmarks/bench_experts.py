"""A step of a mixture of experts on two emulated hosts with a 1 Gbit link between them, under `ep` and under FSDP2.

The step is forward, backward and AdamW on a 2-layer Mixtral with 8 experts. FSDP2 runs on Gloo, a unit to a layer.
Then the causal work of each worker in ring attention, by its compute time.
"""

import json
import math
import statistics
import subprocess
import sys
from pathlib import Path

import torch
import transformers as hf
from harness import bound, medians, not_run, report

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from tests import racks
from tests.forks import run_job

SHAPE, ROUNDS = (4, 128), 5


def model_and_batches():
    torch.manual_seed(0)
    sizes = {"hidden_size": 256, "intermediate_size": 896, "num_hidden_layers": 2, "num_attention_heads": 8}
    config = hf.MixtralConfig(vocab_size=512, num_key_value_heads=2, use_cache=False, **sizes)
    return hf.MixtralForCausalLM(config), torch.randint(512, (ROUNDS + 1, *SHAPE))


def stepper(model, batches):
    optimizer, batches = torch.optim.AdamW(model.parameters(), lr=1e-4), iter(batches)

    def step():
        ids = next(batches)
        loss = model(input_ids=ids, labels=ids).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step


def rank_main():
    import torch.distributed as dist
    from torch.distributed.fsdp import fully_shard

    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    model, batches = model_and_batches()
    for module in (*model.model.layers, model):
        fully_shard(module)
    step = stepper(model, batches.chunk(2, 1)[dist.get_rank()])
    for _ in sys.stdin:
        dist.all_reduce(loss := step())
        print(json.dumps(loss.item() / 2), flush=True)


def against_fsdp2(ranks):
    import onemesh as om

    model, batches = model_and_batches()
    step = stepper(om.parallelize(model, om.init_device_mesh("cpu", (2,), ["ep"])), batches)
    losses = {"ours": [], "FSDP2": []}

    def theirs():
        for rank in ranks:
            print(file=rank.stdin, flush=True)
        losses["FSDP2"].append([json.loads(rank.stdout.readline()) for rank in ranks][-1])

    seconds = medians({"ours": lambda: losses["ours"].append(step().item()), "FSDP2": theirs}, ROUNDS)
    if not all(math.isclose(*pair, rel_tol=1e-3) for pair in zip(*losses.values(), strict=True)):
        raise SystemExit(f"The losses differ: {losses}")
    report(
        "Mixtral step, 4x128, ep=2, 2 emulated hosts at 1 Gbit", "FSDP2", seconds["ours"], seconds["FSDP2"], 2
    )


def ring_attention():
    import onemesh as om

    def attend(workers):
        mesh = om.init_device_mesh("cpu", (workers,), ["cp"])
        held = [worker.memory_bytes for worker in om.workers()]
        options = {"device_mesh": mesh, "placements": [om.Shard(2)]}
        q, k, v, gradient = (om.randn(1, 4, 4096, 64, **options).requires_grad_() for _ in range(4))
        with om.profile() as profile:
            torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True).backward(gradient)
        rows = profile.workers[:workers]
        return max(row.peak_memory_bytes - held[row.id] for row in rows), [row.compute for row in rows]

    alone = attend(1)[0]
    times = [statistics.median(own) for own in zip(*(attend(2)[1] for _ in range(7)))]
    apart = max(times) / min(times) - 1
    bound(
        "causal attention, 4,096 tokens, cp=2: the workers' compute", f"{apart:.1%} apart", "10%", apart < 0.1
    )
    for workers, most in ((4, 0.5), (8, 0.25)):
        share = attend(workers)[0] / alone
        case = f"the same, cp={workers}: peak memory"
        bound(case, f"{share:.0%} of one worker's", f"{most:.0%}", share <= most)


if __name__ == "__main__":
    if sys.argv[1:] == ["rank"]:
        rank_main()
    elif reason := racks.unavailable():
        not_run("experts against FSDP2", reason)
        ring_attention()
    else:
        with racks.Racks(2, 1, "1gbit") as cluster:
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
            ranks = cluster.launch(
                [sys.executable, __file__, "rank"], {"GLOO_SOCKET_IFNAME": "eth0"}, **pipes
            )
            run_job(cluster, lambda: against_fsdp2(ranks))
        ring_attention()

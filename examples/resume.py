"""Training that outlives its workers: when one is lost, it goes on from a snapshot, with another or with fewer.

Run it, and kill one of the processes that it lists. If all are lost, or the job is run again, it takes its checkpoint.
"""

import argparse
import contextlib
from pathlib import Path

import torch
from torch import nn

import onemesh as om

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--listen", help="host:port at which the workers join; by default they run here")
parser.add_argument("--ray", help='the address of a Ray cluster, or "auto"')
parser.add_argument("--workers", type=int, default=3)
parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
parser.add_argument("--steps", type=int, default=2000)
parser.add_argument("--every", type=int, default=100, help="steps between checkpoints")
parser.add_argument("--checkpoint", type=Path, default="checkpoint", help="a folder that all hosts share")
args = parser.parse_args()

om.init(listen=args.listen, ray=args.ray, num_workers=args.workers if args.listen else None)
mesh = om.init_device_mesh(args.device, (args.workers,), mesh_dim_names=["dp"])
print("workers:", ", ".join(f"pid {worker.pid} on {worker.host}" for worker in om.workers()))
om.manual_seed(0)
model = om.parallelize(nn.Sequential(nn.Linear(8, 64), nn.Tanh(), nn.Linear(64, 1)), mesh)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
state = {"model": model, "optimizer": optimizer, "step": 0}
with contextlib.suppress(FileNotFoundError):
    om.load(state, args.checkpoint)  # The random state too, so the batches go on as they would have.
    print(f"resuming from step {state['step']}")

recovery = om.Recovery(state, every=10, checkpoint=args.checkpoint)
while state["step"] < args.steps:
    with recovery:
        x = torch.randn(96, 8)
        loss = nn.functional.mse_loss(model(x), x.sin().sum(1, keepdim=True))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        state["step"] += 1
        if state["step"] % args.every == 0 or state["step"] == args.steps:
            om.save(state, args.checkpoint, background=True)
            print(f"step {state['step']}: loss {loss:.5f}")

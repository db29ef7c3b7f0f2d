"""Train a small Llama to count, on a mesh of three dimensions: pipeline, data and tensor parallelism at once.

python examples/train_3d.py --checkpoint counting
"""

import argparse
from pathlib import Path

import torch
from transformers import LlamaConfig, LlamaForCausalLM

import onemesh as om

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
parser.add_argument("--steps", type=int, default=20)
parser.add_argument("--checkpoint", type=Path, help="a folder to resume from, and to save to")
args = parser.parse_args()

mesh = om.init_device_mesh(args.device, (2, 2, 2), mesh_dim_names=["pp", "dp", "tp"])
om.manual_seed(0)
config = LlamaConfig(
    vocab_size=100, hidden_size=64, intermediate_size=128, num_hidden_layers=4, num_attention_heads=4
)
with torch.device("meta"):  # Each worker initialises only its own piece.
    model = LlamaForCausalLM(config)
om.parallelize(model, mesh)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2, fused=True)
state = {"model": model, "optimizer": optimizer, "step": 0}
if args.checkpoint and args.checkpoint.exists():
    om.load(state, args.checkpoint)

for _ in range(args.steps):
    batch = (torch.randint(100, (16, 1)) + torch.arange(16)) % 100
    loss = om.pipeline_step(
        lambda rows: model(rows, labels=rows, use_cache=False).loss, batch, microbatches=4
    )
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    state["step"] += 1
    print(f"step {state['step']}: loss {loss:.4f}")

if args.checkpoint:
    om.save(state, args.checkpoint)

"""`onemesh demo`: train a small transformer on several workers, beside the same run in one process."""

import argparse
import copy
import time
from collections.abc import Iterator

import torch
from torch import nn
from torch.nn import functional

import onemesh as om
from onemesh.cli.cluster_options import mesh_sizes
from onemesh.errors import InputError

_VOCABULARY, _WIDTH, _HEADS, _LAYERS = 64, 192, 6, 2
_ROWS, _LENGTH = 16, 64


class _Layer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(_WIDTH), nn.LayerNorm(_WIDTH)
        self.qkv, self.out = nn.Linear(_WIDTH, 3 * _WIDTH), nn.Linear(_WIDTH, _WIDTH)
        self.up, self.down = nn.Linear(_WIDTH, 4 * _WIDTH), nn.Linear(4 * _WIDTH, _WIDTH)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        q, k, v = self.qkv(self.norm1(x)).unflatten(-1, (3, _HEADS, -1)).permute(2, 0, 3, 1, 4)
        mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return x + self.down(functional.gelu(self.up(self.norm2(x))))


class _Transformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokens = nn.Embedding(_VOCABULARY, _WIDTH)
        self.positions = nn.Parameter(torch.zeros(_LENGTH, _WIDTH))
        self.layers = nn.Sequential(*(_Layer() for _ in range(_LAYERS)))
        self.norm, self.head = nn.LayerNorm(_WIDTH), nn.Linear(_WIDTH, _VOCABULARY)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.head(self.norm(self.layers(self.tokens(tokens) + self.positions)))


def _batches(count: int) -> list[torch.Tensor]:
    """Sentences of a made-up language, in which each word has two that can follow it."""
    following = torch.randint(_VOCABULARY, (_VOCABULARY, 2))
    words = [torch.randint(_VOCABULARY, (count, _ROWS))]
    for _ in range(_LENGTH):
        words.append(following[words[-1], torch.randint(2, (count, _ROWS))])
    return list(torch.stack(words, -1))


def _train(model: nn.Module, batches: list[torch.Tensor], compiled: bool) -> Iterator[tuple[float, float]]:
    """Each step's loss and seconds. It is the same step with and without workers."""
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, fused=True)

    def step(batch: torch.Tensor) -> torch.Tensor:
        loss = functional.cross_entropy(model(batch[:, :-1]).flatten(0, 1), batch[:, 1:].flatten())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss

    take_step = om.compile(step) if compiled else step
    for batch in batches:
        start = time.perf_counter()
        value = take_step(batch).item()
        om.synchronize()
        yield value, time.perf_counter() - start


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--mesh", type=mesh_sizes, default="dp=2", help="such as dp=2,tp=2 (default: %(default)s)")
    add("--device", choices=["cpu", "cuda"], default="cpu")
    add("--steps", type=int, default=30)


def run(arguments: argparse.Namespace) -> int:
    if arguments.steps < 1:
        raise InputError(f"--steps must be at least 1, not {arguments.steps}.")
    torch.manual_seed(0)
    model, batches = _Transformer(), _batches(arguments.steps)
    try:
        mesh = om.init_device_mesh(arguments.device, tuple(arguments.mesh.values()), list(arguments.mesh))
        spread = om.parallelize(copy.deepcopy(model), mesh)
    except (ValueError, RuntimeError) as error:
        raise InputError(str(error)) from None
    for worker in om.workers():
        print(f"worker {worker.id}: {worker.device} on {worker.host}, pid {worker.pid}")
    plan = str(om.parallel_plan(spread)).splitlines()
    print("", *(line for line in plan if not line.startswith("layers.1") and ".bias" not in line), sep="\n")
    with torch.no_grad():
        logits = spread(batches[0][:, :-1])
    pieces = [tuple(shape) for shape in logits.local_shapes]
    print(f"logits {tuple(logits.shape)} lie as {list(logits.placements)}: {pieces}")
    print("\nstep  onemesh loss  one-process loss")
    seconds, worst = [], 0.0
    # One run after the other: torch's threads would go on spinning after each step, on the workers' cores.
    runs = _train(spread, batches, compiled=True), list(_train(model, batches, compiled=False))
    for step, (ours, theirs) in enumerate(zip(*runs), 1):
        seconds.append((ours[1], theirs[1]))
        worst = max(abs(ours[0] / theirs[0] - 1), worst)
        if step % 5 == 0 or step in (1, arguments.steps):
            print(f"{step:4}  {ours[0]:12.5f}  {theirs[0]:16.5f}", flush=True)
    speed, alone = _ROWS * _LENGTH / torch.tensor(seconds).median(0).values
    print(f"\nlargest relative difference in loss: {worst:.1e}")
    print(f"speed: {speed:,.0f} tokens/s on {mesh.label()}, and {alone:,.0f} in one process with all cores")
    return 0

"""What `om.Recovery` costs distilgpt2 (4x128, AdamW, dp=2), and how quickly a run goes on after a kill.

Steps are timed one by one. A run with kills must end with the losses of the run without.
"""

import itertools
import os
import signal
import statistics
import threading
import time
import warnings

import torch
import transformers as hf
from harness import bound

import onemesh as om

EVERY, MINUTES, SHORT = 10, 3, 3


def run(every, steps, kills=False):
    """The losses; and when each pass began and ended, and each kill came. With no interval there is no `Recovery`."""
    torch.manual_seed(0)
    model = hf.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2", use_cache=False).train()
    model.loss_type = "ForCausalLM"
    mesh = om.init_device_mesh("cpu", (2,), ["dp"])
    optimizer = torch.optim.AdamW(om.parallelize(model, mesh).parameters(), lr=1e-5, fused=True)
    state = {"model": model, "optimizer": optimizer, "losses": []}
    begun, ended, killed, over = [], [], [], threading.Event()

    def step():
        begun.append(time.monotonic())
        ids = torch.randint(model.config.vocab_size, (4, 128))
        loss = model(input_ids=ids, labels=ids).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        state["losses"].append(loss.item())

    def kill():
        while not over.wait(60 if killed else 30):
            pid = om.workers()[0].pid
            time.sleep(0.3 + len(killed) * 0.7)  # That answer comes between two steps.
            killed.append(time.monotonic())
            os.kill(pid, signal.SIGKILL)

    step()
    om.synchronize()
    recovery, killer = every and om.Recovery(state, every), threading.Thread(target=kill, daemon=True)
    ended.append(time.monotonic())
    if kills:
        killer.start()
    while len(state["losses"]) <= steps:
        if recovery:
            with recovery:
                step()
        else:
            step()
        ended.append(time.monotonic())
    over.set()
    return state["losses"], begun, ended, killed


def main():
    warnings.simplefilter("ignore", RuntimeWarning)
    _, _, ended, _ = run(EVERY, 3 * EVERY + 1)
    seconds = [b - a for a, b in itertools.pairwise(ended)]
    plain = statistics.median(s for place, s in enumerate(seconds) if place % EVERY)
    cost = (statistics.median(seconds[EVERY::EVERY]) - plain) / (EVERY * plain)
    bound(f"a snapshot at every {EVERY}th step of {plain:.2f} s", f"{cost:.1%}", "at most 5%", cost <= 0.05)

    expected, _, ended, _ = run(None, EVERY * 2)
    alone = statistics.median(b - a for a, b in itertools.pairwise(ended))
    steps = round(MINUTES * 60 * 0.87 / alone)
    losses, begun, ended, killed = run(SHORT, steps, kills=True)
    if losses[: len(expected)] != expected:
        raise SystemExit("The losses of the run with kills differ.")
    pause = max(min(start for start in begun if start > moment) - moment for moment in killed)
    bound("from a kill to the next step's start, the longest", f"{pause:.1f} s", "at most 3 s", pause <= 3)
    speed = steps * alone / (ended[-1] - ended[0])
    case = f"speed with {len(killed)} kills in {ended[-1] - ended[0]:.0f} s, and a snapshot at every {SHORT}rd step"
    bound(case, f"{speed:.0%}", "at least 85%", speed >= 0.85)


if __name__ == "__main__":
    main()

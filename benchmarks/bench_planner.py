"""How long `onemesh plan` takes, and its memory: the whole command, with its imports, in a process of its own."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time

from harness import bound

ROUNDS, MOST_BYTES = 3, 2e9
LLAMA_8B = {
    "model_type": "llama",
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": 131072,
}
GPT_175B = {"model_type": "gpt2", "n_embd": 12288, "n_head": 96, "n_layer": 96, "n_positions": 2048}
CASES = {
    "searching for Llama 3.1 8B on 16 × 8 cards": (
        LLAMA_8B,
        "--batch 512 --sequence 8192 --hosts 16 --device h100-80gb",
        20,
    ),
    "the same with recomputation and shorter rows": (
        LLAMA_8B,
        "--batch 1024 --sequence 2048 --hosts 16 --device h100-80gb --recompute",
        20,
    ),
    "pricing one mesh for GPT 175B on 512 cards": (
        GPT_175B,
        "--batch 1536 --sequence 2048 --hosts 64 --device a100-80gb --mesh dp=8,tp=8,pp=8 --microbatch 1 --recompute",
        10,
    ),
}


def planned(config, options):
    """The command's seconds and peak bytes."""
    with tempfile.NamedTemporaryFile("w", suffix=".json") as file:
        json.dump(config, file)
        file.flush()
        words = ["plan", file.name, *options.split(), "--devices-per-host", "8", "--json"]
        start = time.perf_counter()
        with subprocess.Popen([sys.executable, "-m", "onemesh", *words], stdout=subprocess.PIPE) as process:
            output = process.stdout.read()
            _, status, usage = os.wait4(process.pid, 0)
    if status or not json.loads(output)["candidates"][0]["fits"]:
        raise SystemExit("The planner has found nothing that fits.")
    return time.perf_counter() - start, usage.ru_maxrss * 1024


if __name__ == "__main__":
    for name, (config, options, target) in CASES.items():
        times, peaks = zip(*(planned(config, options) for _ in range(ROUNDS)))
        seconds = statistics.median(times)
        bound(name, f"{seconds:.1f} s", f"{target} s", seconds < target)
        bound(f"{name}: peak memory", f"{max(peaks) / 1e9:.2f} GB", "2 GB", max(peaks) < MOST_BYTES)

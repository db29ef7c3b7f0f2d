"""Greedy `generate` of SmolLM2-135M in float32, compiled with `tp` on 2 workers, against one process on the same cores.

All use the default cache. Each round answers a prompt of another length, and its time includes reading the prompt.
A second case goes on with one text, so that no length of the cache ever comes twice. First calls start with empty
caches of kernels.
"""

import itertools
import os
import tempfile
import time
import warnings

import torch
from gloo_ranks import GlooRanks
from harness import medians, not_run, report

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOKENS = 32
TEXT = (
    "The history of the printing press begins long before Gutenberg, in East Asia, where carved wooden blocks were "
    "used to copy texts and pictures onto cloth and later onto paper, and it goes on with movable type made of clay"
)
PROMPTS = (12, 16, 9, 21, 14, 25, 18, 11, 23)  # tokens; the first two warm up


def loaded():
    from transformers import AutoModelForCausalLM, AutoTokenizer

    warnings.filterwarnings("ignore", category=FutureWarning)
    text = AutoTokenizer.from_pretrained(MODEL)(TEXT, return_tensors="pt").input_ids
    return AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).eval(), text


def generated(model, ids, **options):
    """With no end token, every call gives as many tokens."""
    options |= {"max_new_tokens": TOKENS, "do_sample": False, "eos_token_id": [], "pad_token_id": 0}
    return model.generate(ids, attention_mask=torch.ones_like(ids), **options).tolist()


def answers(model, text):
    lengths = iter(PROMPTS)
    return lambda: generated(model, text[:, : next(lengths)])


def continuations(model, text):
    from transformers import DynamicCache

    cache, tokens = DynamicCache(config=model.config), text.tolist()

    def run():
        tokens[:] = generated(model, torch.tensor(tokens), past_key_values=cache)
        return tokens[:]

    return run


def plain_answers():
    return answers(*loaded())


def plain_continuations():
    return continuations(*loaded())


def compiled_answers():
    model, text = loaded()
    model.forward = torch.compile(model.forward)
    return answers(model, text)


def compared(contenders, rounds, warmup):
    """Median seconds, and those of each first call."""
    results, first = {name: [] for name in contenders}, {}

    def noting(name):
        def run():
            start = time.perf_counter()
            results[name].append(contenders[name]())
            first.setdefault(name, time.perf_counter() - start)

        return run

    seconds = medians({name: noting(name) for name in contenders}, rounds, warmup)
    if any(a != b for a, b in itertools.pairwise(results.values())):
        raise SystemExit("The tokens differ.")
    return seconds, first


def main(peer):
    import onemesh as om

    try:
        model, text = loaded()
    except (ImportError, OSError):
        return not_run("decoding against one process", f"it needs transformers and {MODEL}")
    model = om.compile(om.parallelize(model, om.init_device_mesh("cpu", (2,), ["tp"])))
    peers = {"one process": peer.job(plain_answers), "torch.compile": peer.job(compiled_answers)}
    seconds, first = compared({"ours": answers(model, text), **peers}, len(PROMPTS) - 2, 2)
    for name, target in zip(peers, (1.25, None)):
        report(
            "a token of SmolLM2-135M, tp=2", name, seconds["ours"] / TOKENS, seconds[name] / TOKENS, target
        )
    report(f"the first {TOKENS} tokens", "torch.compile", first["ours"], first["torch.compile"], 1)
    seconds, _ = compared({"ours": continuations(model, text), "theirs": peer.job(plain_continuations)}, 5, 1)
    case = "a token at a length that is new"
    return report(case, "one process", seconds["ours"] / TOKENS, seconds["theirs"] / TOKENS, 1.25)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as kernels:
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = kernels
        with GlooRanks(1) as process:
            main(process)

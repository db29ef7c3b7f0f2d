"""Steps of tiny models on 2 workers, at a length that they have not met: eager against the same length again, and
compiled against eager.

With a hidden size of 32, nearly all of the time is the controller's and the workers' own. Dropout is off, so that
the losses can be compared with those of one plain process.
"""

import copy
import functools
import itertools
import math

import torch
import transformers as hf
from harness import medians, report

import onemesh as om

ROUNDS, TOKENS, VOCABULARY = 41, 8, 128
IDS = {"vocab_size": VOCABULARY, "bos_token_id": 0, "eos_token_id": 1}


def llama():
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2}
    return hf.LlamaForCausalLM(hf.LlamaConfig(num_hidden_layers=2, **sizes, **IDS)).eval()


def gpt2():
    return hf.GPT2LMHeadModel(hf.GPT2Config(n_layer=2, n_embd=32, n_head=4, **IDS)).eval()


def tokens(rows, length):
    return torch.randint(2, VOCABULARY, (rows, length), generator=torch.Generator().manual_seed(length))


def trainer(model, compile=lambda step: step):
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)

    @compile
    def step(ids):
        loss = model(ids, labels=ids).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss

    return lambda length: step(tokens(4, length)).item()


def decoder(model):
    options = {"min_new_tokens": TOKENS, "max_new_tokens": TOKENS, "do_sample": False, "pad_token_id": 0}

    def decode(length):
        prompt = tokens(1, length)
        return model.generate(prompt, attention_mask=torch.ones_like(prompt), **options).sum().item()

    return decode


def check(case, results, reference):
    for length, found in results:
        if not math.isclose(found, expected := reference(length), rel_tol=1e-4):
            raise SystemExit(f"{case}: {found} is not {expected} at length {length}")


def compare(case, build, kind, job, lengths, rounds):
    torch.manual_seed(0)
    plain, results = build(), []
    run = job(om.parallelize(copy.deepcopy(plain), om.init_device_mesh("cpu", (2,), [kind])))

    def at(length):
        results.append((length, run(length)))
        om.synchronize()

    contenders = {"new": lambda: at(next(lengths)), "again": lambda: at(results[-1][0])}
    seconds = medians(contenders, rounds, warmup=3)
    check(case, results, job(plain))
    report(f"{case}, {kind}=2", "the same length again", seconds["new"], seconds["again"], 1 / 1.5)
    om.shutdown()  # so that the next case finds no plan


def compare_compiled(case, build):
    """The two take their lengths from one count, so that neither finds the other's plans."""
    torch.manual_seed(0)
    plain, mesh, lengths = build(), om.init_device_mesh("cpu", (2,), ["dp"]), itertools.count(9)
    eager, compiled = (om.parallelize(copy.deepcopy(plain), mesh) for _ in range(2))
    steps = {"eager": trainer(eager), "compiled": trainer(compiled, om.compile)}
    results = {name: [] for name in steps}

    def at_next(name):
        results[name].append((length := next(lengths), steps[name](length)))
        om.synchronize()

    seconds = medians({name: functools.partial(at_next, name) for name in steps}, ROUNDS, warmup=3)
    for own in results.values():
        check(case, own, trainer(copy.deepcopy(plain)))
    report(f"{case}, dp=2", "an eager step at a new length", seconds["compiled"], seconds["eager"], 1)
    om.shutdown()


if __name__ == "__main__":
    torch.set_num_threads(1)  # The reference is not timed, and is too small for more.
    for name, build in (("Llama", llama), ("GPT-2", gpt2)):
        for kind in ("dp", "fsdp", "tp"):
            compare(f"{name} step at a new length", build, kind, trainer, itertools.count(9), ROUNDS)
        compare_compiled(f"compiled {name} step at a new length", build)
    compare(
        f"Llama, {TOKENS} tokens at new lengths", llama, "tp", decoder, itertools.count(9, TOKENS + 1), 15
    )

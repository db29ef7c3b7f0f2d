"""Greedy decoding with `tp` on 2 workers, against DTensor's usual column and row plan on Gloo.

The model has SmolLM2-135M's sizes and random weights, but 12 heads rather than 9: DTensor's plan needs a
number that the workers divide.
"""

from fnmatch import fnmatch

import torch
from gloo_ranks import GlooRanks
from harness import medians, report

import onemesh as om

TOKENS = 16


def llama():
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    sizes = {"vocab_size": 49152, "hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30}
    return LlamaForCausalLM(LlamaConfig(**sizes, num_attention_heads=12, num_key_value_heads=4)).eval()


def decoder(model):
    prompt = torch.arange(100, 116)[None]
    options = {"min_new_tokens": TOKENS, "max_new_tokens": TOKENS, "do_sample": False, "pad_token_id": 0}
    return lambda: model.generate(prompt, attention_mask=torch.ones_like(prompt), **options).tolist()


def dtensor_decoder():
    from torch.distributed.tensor import Replicate, init_device_mesh
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    plan = {"lm_head": ColwiseParallel(output_layouts=Replicate())}
    plan |= {f"model.layers.*.*.{name}_proj": ColwiseParallel() for name in ("q", "k", "v", "gate", "up")}
    plan |= {f"model.layers.*.*.{name}_proj": RowwiseParallel() for name in ("o", "down")}
    model, mesh = llama(), init_device_mesh("cpu", (2,))
    for name, module in list(model.named_modules()):
        for pattern, style in plan.items():
            if fnmatch(name, pattern):
                parallelize_module(module, mesh, style)
    return decoder(model)


if __name__ == "__main__":
    with GlooRanks(2) as ranks:
        ours = decoder(om.parallelize(llama(), om.init_device_mesh("cpu", (2,), ["tp"])))
        theirs = ranks.job(dtensor_decoder)
        if ours() != theirs():
            raise SystemExit("The tokens differ.")
        seconds = medians({"ours": ours, "theirs": theirs}, rounds=5, warmup=0)
        report(
            "decode a token, 30-layer Llama, tp=2",
            "DTensor on Gloo",
            seconds["ours"] / TOKENS,
            seconds["theirs"] / TOKENS,
            1.5,
        )

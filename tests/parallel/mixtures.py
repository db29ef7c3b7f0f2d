"""Tiny mixtures of experts: from transformers, and as users write them."""

from types import SimpleNamespace

import torch
import torch.nn.functional as F
import transformers as hf
from torch import nn

from tests.parallel.models import VOCABULARY

_COMMON = {
    "vocab_size": VOCABULARY,
    "bos_token_id": 0,
    "eos_token_id": 1,
    "pad_token_id": 0,
    "hidden_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "intermediate_size": 24,
    "num_experts_per_tok": 2,
    "initializer_range": 0.2,
}


def _built(family, **options):
    return getattr(hf, f"{family}ForCausalLM")(getattr(hf, f"{family}Config")(**_COMMON | options))


def mixtral(experts=4, **options):
    return _built("Mixtral", num_local_experts=experts, output_router_logits=True, **options)


def qwen(experts=6):
    return _built("Qwen3Moe", num_experts=experts, moe_intermediate_size=8, output_router_logits=True)


def deepseek(experts=8):
    ranks = {
        "q_lora_rank": 8,
        "kv_lora_rank": 8,
        "qk_rope_head_dim": 4,
        "qk_nope_head_dim": 4,
        "v_head_dim": 4,
    }
    groups = {"n_routed_experts": experts, "n_group": 2, "topk_group": 1, "first_k_dense_replace": 1}
    return _built("DeepseekV3", moe_intermediate_size=12, num_key_value_heads=4, **ranks, **groups)


def gpt_oss(experts=4):
    return _built(
        "GptOss", num_local_experts=experts, head_dim=4, sliding_window=4, output_router_logits=True
    )


class ListOfExperts(nn.Module):
    def __init__(self, width, experts, style, inside=24):
        super().__init__()
        self.router, self.style = nn.Linear(width, experts), style
        self.experts = nn.ModuleList(
            nn.Sequential(nn.Linear(width, inside), nn.GELU(), nn.Linear(inside, width))
            for _ in range(experts)
        )

    def forward(self, x):
        rows = x.flatten(0, 1)
        scores = self.router(rows).softmax(-1)
        weights, chosen = scores.topk(2)
        self.balance = (F.one_hot(chosen, len(self.experts)).float().mean((0, 1)) * scores.mean(0)).sum()
        out = torch.zeros_like(rows)
        for number, expert in enumerate(self.experts):
            if self.style == "where":
                token, slot = torch.where(chosen == number)
                out.index_add_(0, token, expert(rows[token]) * weights[token, slot, None])
            elif (mask := (chosen == number).any(1)).any():
                out[mask] += (weights * (chosen == number)).sum(1, keepdim=True)[mask] * expert(rows[mask])
        return out.view_as(x)


class Handwritten(nn.Module):
    def __init__(self, experts=6, style="where", width=16, inside=24):
        super().__init__()
        self.tokens = nn.Embedding(VOCABULARY, width)
        self.layers = nn.ModuleList(ListOfExperts(width, experts, style, inside) for _ in range(2))
        self.head = nn.Linear(width, VOCABULARY)

    def forward(self, input_ids, labels=None):
        x = self.tokens(input_ids)
        for layer in self.layers:
            x = x + layer(x)
        logits, balance = self.head(x), sum(vars(layer).pop("balance") for layer in self.layers)
        loss = None if labels is None else F.cross_entropy(logits.flatten(0, 1), labels.flatten()) + balance
        return SimpleNamespace(loss=loss, aux_loss=balance, logits=logits)


MIXTURES = {
    "mixtral": mixtral,
    "qwen": qwen,
    "deepseek": deepseek,
    "gpt_oss": gpt_oss,
    "list": Handwritten,
    "masks": lambda: Handwritten(style="mask"),
}

"""Small training steps, and what real workers move and hold in them."""

import contextlib
import copy
import gc

import torch
import transformers as hf
from torch import nn

import onemesh as om

_WORDS = {"vocab_size": 512, "bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 0, "use_cache": False}


def _sizes(layers):
    return {"hidden_size": 128, "num_attention_heads": 4, "num_hidden_layers": layers, **_WORDS}


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm, self.up, self.down = (
            nn.LayerNorm(width),
            nn.Linear(width, 3 * width),
            nn.Linear(3 * width, width),
        )

    def forward(self, x):
        return x + self.down(self.up(self.norm(x)).relu().square())


class Handwritten(nn.Module):
    def __init__(self, layers, width=128):
        super().__init__()
        self.embedding = nn.Embedding(512, width)
        self.blocks = nn.ModuleList(Block(width) for _ in range(layers))
        self.head = nn.Linear(width, 8)

    def forward(self, tokens):
        x = self.embedding(tokens)
        for block in self.blocks:
            x = block(x)
        return self.head(x).square().mean()


MODELS = {
    "gpt2": lambda n: hf.GPT2LMHeadModel(hf.GPT2Config(**_sizes(n), n_positions=128, attn_pdrop=0)),
    "llama": lambda n: hf.LlamaForCausalLM(
        hf.LlamaConfig(**_sizes(n), intermediate_size=384, num_key_value_heads=2)
    ),
    "qwen": lambda n: hf.Qwen3ForCausalLM(
        hf.Qwen3Config(
            **_sizes(n), intermediate_size=384, num_key_value_heads=2, head_dim=32, tie_word_embeddings=True
        )
    ),
    "bert": lambda n: hf.BertForMaskedLM(hf.BertConfig(**_sizes(n), intermediate_size=384)),
    "t5": lambda n: hf.T5ForConditionalGeneration(
        hf.T5Config(
            d_model=128, d_kv=32, d_ff=256, num_layers=n, num_heads=4, decoder_start_token_id=0, **_WORDS
        )
    ),
    "handwritten": Handwritten,
}


def mixture(layers, inside=256):
    return hf.MixtralForCausalLM(
        hf.MixtralConfig(
            **_sizes(layers), intermediate_size=inside, num_key_value_heads=2, num_local_experts=4
        )
    )


def loss_in(dtype=None):
    def loss(model, tokens):
        with om.autocast(dtype) if dtype else contextlib.nullcontext():
            return model(tokens) if isinstance(model, Handwritten) else model(tokens, labels=tokens).loss

    return loss


def checkpointed(model):
    enable = getattr(model, "activation_checkpointing_enable", model.gradient_checkpointing_enable)
    enable({"use_reentrant": False})
    return model


def sizes_of(kinds):
    """From "dp=2,tp=2"."""
    return {name: int(size) for name, size in (entry.split("=") for entry in kinds.split(","))}


def measured(model, loss, batch, candidate):
    """The bytes that workers move in a second step, and the most that the fullest holds."""
    mesh = om.init_device_mesh("cpu", tuple(candidate.mesh.values()), list(candidate.mesh))
    gc.collect()
    before = {worker.id: worker.memory_bytes for worker in om.workers()}
    model = om.parallelize(copy.deepcopy(model), mesh)
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(2):
        with om.profile() as profile:
            om.pipeline_step(lambda rows: loss(model, rows), batch, microbatches=candidate.microbatches)
            optimizer.step()
            optimizer.zero_grad()
    return profile.bytes_moved, max(row.peak_memory_bytes - before[row.id] for row in profile.workers)

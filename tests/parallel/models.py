"""Tiny Hugging Face models, and a comparison of one training step with the same step in one process."""

import copy

import torch
import transformers as hf

import onemesh as om
from tests.compare import assert_same

VOCABULARY = 53


def tokens(rows=4, length=7):
    return torch.randint(2, VOCABULARY, (rows, length))


def text_batch(masked=False):
    ids = tokens()
    batch = {"input_ids": ids, "labels": ids.masked_fill(ids % 5 == 0, -100)}
    if masked:
        batch["attention_mask"] = (torch.arange(7) < torch.tensor([[7], [5], [7], [3]])).long()
    return batch


_IDS = {"vocab_size": VOCABULARY, "bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 0}
_LAYERS = {"num_hidden_layers": 2, "intermediate_size": 40}


def gpt2():
    return hf.GPT2LMHeadModel(hf.GPT2Config(n_layer=2, n_embd=24, n_head=3, n_positions=32, **_IDS))


def llama(heads=9, kv_heads=3, family="Llama"):
    sizes = {"hidden_size": 36, "num_attention_heads": heads, "num_key_value_heads": kv_heads}
    config = getattr(hf, f"{family}Config")(**sizes, tie_word_embeddings=True, **_LAYERS, **_IDS)
    return getattr(hf, f"{family}ForCausalLM")(config)


def t5():
    sizes = {"d_model": 16, "d_kv": 4, "d_ff": 24, "num_layers": 2, "num_heads": 3}
    return hf.T5ForConditionalGeneration(hf.T5Config(**sizes, decoder_start_token_id=0, **_IDS))


def vit():
    sizes = {"hidden_size": 24, "num_attention_heads": 3, "image_size": 12, "patch_size": 4}
    return hf.ViTForImageClassification(hf.ViTConfig(**sizes, num_labels=5, **_LAYERS))


def bert():
    return hf.BertForMaskedLM(hf.BertConfig(hidden_size=24, num_attention_heads=3, **_LAYERS, **_IDS))


def neox():
    return hf.GPTNeoXForCausalLM(hf.GPTNeoXConfig(hidden_size=24, num_attention_heads=3, **_LAYERS, **_IDS))


MODELS = {
    "gpt2": (gpt2, text_batch),
    "llama": (llama, lambda: text_batch(masked=True)),
    "t5": (t5, lambda: {**text_batch(masked=True), "labels": tokens(length=5)}),
    "vit": (vit, lambda: {"pixel_values": torch.randn(4, 3, 12, 12), "labels": torch.tensor([0, 4, 2, 1])}),
    "bert": (bert, lambda: text_batch(masked=True)),
    "neox": (neox, text_batch),
    "phi3": (lambda: llama(6, 2, "Phi3"), text_batch),
}


def mesh_of(make_mesh, kinds):
    """From "dp=2,tp=2"."""
    sizes = dict(entry.split("=") for entry in kinds.split(","))
    return make_mesh(tuple(map(int, sizes.values())), list(sizes))


def assert_same_gradients(ours, theirs, tolerance=1e-4):
    scale = max(p.grad.abs().max().item() for p in theirs.parameters() if p.grad is not None)
    for (name, a), b in zip(ours.named_parameters(), theirs.parameters(), strict=True):
        assert_same(
            a.grad, b.grad, rtol=1e-3, atol=tolerance * scale, msg=lambda text, name=name: f"{name}: {text}"
        )


def check_step(model, batch, mesh, placements=None):
    """Loss and gradients with dropout off. Returns the parallelized model and the step's profile."""
    ours = om.parallelize(copy.deepcopy(model.eval()), mesh, placements)
    expected = model(**batch).loss
    expected.backward()
    with om.profile() as profile:
        loss = ours(**batch).loss
        loss.backward()
    assert_same(loss, expected, rtol=1e-4, atol=0)
    assert_same_gradients(ours, model)
    return ours, profile

"""A Hugging Face language model without its weights, and a training step for it."""

import contextlib
from typing import Any

import torch
from torch import nn

from onemesh.errors import InputError, first_line, require
from onemesh.planner.dry_run import Job
from onemesh.tensors.autocast import autocast
from onemesh.torch_compat import meta_device


def model_named(name: str, recompute: bool) -> nn.Module:
    """From a name on the hub, a folder or a `config.json`."""
    transformers = require("transformers", "models")
    from transformers.initialization import no_init_weights

    transformers.logging.set_verbosity_error()
    try:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    except Exception as error:
        raise InputError(f"cannot read the configuration of {name}: {first_line(error)}") from None
    config, kind = _language_model(transformers, config)
    try:
        with meta_device.unwatched(), torch.device("meta"), no_init_weights():
            model = kind.from_config(config, dtype=torch.float32)
        model.tie_weights()
        if recompute:
            # Later versions of transformers 5 have renamed it.
            enable = getattr(model, "activation_checkpointing_enable", model.gradient_checkpointing_enable)
            enable({"use_reentrant": False})
    except Exception as error:
        raise InputError(f"cannot build {name}: {first_line(error)}") from None
    return model.train()


def _language_model(transformers: Any, config: Any) -> tuple[Any, Any]:
    from transformers.models.auto import modeling_auto as auto

    causal = (auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, transformers.AutoModelForCausalLM)
    masked = (auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES, transformers.AutoModelForMaskedLM)
    both = (auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES, transformers.AutoModelForSeq2SeqLM)
    for own in (config, config.get_text_config()):
        kinds = [
            (names[own.model_type], kind) for names, kind in (both, masked, causal) if own.model_type in names
        ]
        named = [kind for name, kind in kinds if name in (own.architectures or ())]
        if kinds:
            return own, named[0] if named else kinds[0][1]
    raise InputError(f"a {config.model_type} model is no language model: plan it from Python, with om.plan")


def job_for(model: nn.Module, batch: int, sequence: int, dtype: str) -> Job:
    """Forward, backward and AdamW on full rows of tokens."""
    token = 1 + (getattr(model.config, "pad_token_id", None) == 1)

    def loss(model: nn.Module, tokens: torch.Tensor) -> torch.Tensor:
        with contextlib.nullcontext() if dtype == "float32" else autocast(getattr(torch, dtype)):
            return model(input_ids=tokens, labels=tokens).loss

    return Job(loss, torch.full((1, sequence), token).expand(batch, sequence), batch, torch.optim.AdamW)

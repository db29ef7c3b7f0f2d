"""Keeps Hugging Face's Trainer and Lightning from spreading a model that is on a mesh over the host's cards.

Each counts the cards, and then copies the model or the whole script for every one. Neither has a setting that a
model could carry, so a few of their methods are wrapped, once they are imported. Accelerate needs nothing.
"""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

from onemesh.one_gpu.residence import model_on_gpus
from onemesh.torch_compat.after_import import after_import


def adapt() -> None:
    after_import("transformers.trainer", _adapt_transformers)
    for package in ("lightning.pytorch", "pytorch_lightning"):
        after_import(package, _adapt_lightning)
    for package in ("lightning.fabric", "lightning_fabric"):
        after_import(package, _count_one_card)


def _wrap(owner: object, name: str, wrapper: Callable[..., object]) -> None:
    """Put `wrapper(usual, ...)` in the place of a method."""
    usual = getattr(owner, name)
    setattr(owner, name, functools.wraps(usual)(lambda *args, **kwargs: wrapper(usual, *args, **kwargs)))


def _adapt_transformers(module: ModuleType) -> None:
    _wrap(module.Trainer, "__init__", _make_trainer)
    for name in ("train", "evaluate", "predict"):  # The model may be spread only once the Trainer has it.
        _wrap(module.Trainer, name, lambda usual, trainer, *a, **k: usual(_on_one_card(trainer), *a, **k))


def _make_trainer(usual: Callable[..., None], trainer: object, *args: object, **kwargs: object) -> None:
    usual(trainer, *args, **kwargs)
    _on_one_card(trainer)


def _on_one_card(trainer: Any) -> object:
    if "training_step" not in vars(trainer) and model_on_gpus(trainer.model):
        # As Trainer does itself for a model that is spread over several devices.
        trainer.is_model_parallel, trainer.args._n_gpu = True, min(trainer.args.n_gpu, 1)
        trainer._train_batch_size = trainer.args.train_batch_size
        # It reads each step's loss anyway, and demands that it be on its own device.
        _wrap(trainer, "training_step", lambda step, *a, **k: step(*a, **k).cpu().to(trainer.args.device))
    return trainer


def _count_one_card(package: ModuleType) -> None:
    """For `devices="auto"`, the default."""
    accelerator = package.accelerators.CUDAAccelerator
    count = accelerator.auto_device_count
    accelerator.auto_device_count = staticmethod(lambda: min(count(), 1))


def _adapt_lightning(package: ModuleType) -> None:
    _count_one_card(package)
    for name in ("fit", "validate", "test", "predict"):
        _wrap(package.Trainer, name, _run_alone)


def _run_alone(
    usual: Callable[..., object], trainer: Any, model: object = None, *args: object, **kwargs: object
) -> object:
    processes = trainer.num_devices * trainer.num_nodes
    if processes > 1 and model_on_gpus(trainer.lightning_module if model is None else model):
        raise ValueError(
            f"This Trainer would start the script {processes} times, but the model is on a mesh already, which one "
            "process drives. Give the Trainer devices=1, or make it after the mesh."
        )
    return usual(trainer, model, *args, **kwargs)

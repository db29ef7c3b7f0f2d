"""transformers skips a model's initialisers under `torch.device("meta")`. They must run there to be recorded."""

import functools
import traceback
import weakref
from types import ModuleType
from typing import Any

import torch
from torch import nn

from onemesh.parallel.meta_init import history

_DONE = "_is_hf_initialized"
# transformers' own mark would make it skip these modules later, when they have real memory.
_done: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()


def initialise_on_meta(modeling: ModuleType) -> None:
    usual = modeling.PreTrainedModel.init_weights

    @functools.wraps(usual)
    def init_weights(model: Any, *args: object, **kwargs: object) -> object:
        if torch.get_default_device().type == "meta" and not (_is_loading(modeling) or _initialised(model)):
            history.forget(model)
        return usual(model, *args, **kwargs)

    modeling.PreTrainedModel.init_weights = init_weights


def _is_loading(modeling: ModuleType) -> bool:
    """`from_pretrained` builds on the meta device too, and fills the model by itself."""
    frames = (frame for frame, _ in traceback.walk_stack(None) if frame.f_globals is vars(modeling))
    return any(frame.f_code.co_name == "from_pretrained" for frame in frames)


def _initialised(model: Any) -> bool:
    """Run the initialisers, and say whether that worked: one that reads a value cannot run here."""
    unmarked = [module for module in model.modules() if not hasattr(module, _DONE)]
    for module in unmarked:
        own = (*module.parameters(recurse=False), *module.buffers(recurse=False))
        if id(module) in _done or not all(tensor.is_meta for tensor in own):
            setattr(module, _DONE, True)
    try:
        model.initialize_weights()
    except Exception:
        return False
    finally:
        for module in unmarked:
            vars(module).pop(_DONE, None)
            _done[id(module)] = module
    return True

"""Every random op takes its key from torch's own generator."""

import torch

_KEYS = 2**63 - 1


def draw_key(generator: torch.Generator | None = None) -> int:
    """A Philox key. Seeding the generator, saving it and restoring it thus all just work."""
    return int(torch.randint(_KEYS, (), generator=generator, device=generator.device if generator else "cpu"))


def manual_seed(seed: int) -> torch.Generator:
    """The same as `torch.manual_seed`."""
    return torch.manual_seed(seed)

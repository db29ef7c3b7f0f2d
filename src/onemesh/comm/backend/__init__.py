"""The torch.distributed backend "onemesh"."""

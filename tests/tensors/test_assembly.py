"""Pieces that are cut from a plain tensor by its layout's boxes are put together as that tensor."""

import random

import torch

from onemesh.runtime.protocol.commands import mask_of
from onemesh.runtime.protocol.packing import pack, take
from onemesh.tensors import assembly
from tests.layouts import random_layout, random_mesh


def test_each_piece_is_sent_once_and_lands_in_its_box():
    rng = random.Random(0)
    for _ in range(1000):
        mesh, shape = random_mesh(rng), [rng.randint(0, 9) for _ in range(rng.randint(0, 3))]
        layout = random_layout(rng, mesh, shape).reduced()
        dtype = rng.choice([torch.bool, torch.bfloat16, torch.float32, torch.int64, torch.complex128])
        expected = torch.randint(100, shape).to(dtype)
        mask, ranks = assembly.senders(layout)
        assert sorted(ranks) == [rank for rank in layout.owners() if 0 not in layout.local_shape(rank)]
        assert mask == mask_of([mesh.workers[rank] for rank in ranks])
        pieces = {rank: bytearray(pack(take(expected, layout.box(rank))).data) for rank in ranks}
        whole = torch.zeros(shape[::-1], dtype=dtype).permute(list(range(len(shape)))[::-1])
        assembly.fill(whole, layout, pieces)
        assert whole.equal(expected), layout

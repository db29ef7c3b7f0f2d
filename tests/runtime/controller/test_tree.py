"""The shape of the tree of relays, and what each branch of it is sent."""

from collections import Counter

import pytest

from onemesh.runtime.controller.tree import parents_of
from onemesh.runtime.protocol.channel import decode, encode
from onemesh.runtime.protocol.relaying import Parcel


@pytest.mark.parametrize(("hosts", "depth"), [(1, 1), (8, 1), (9, 2), (72, 2), (128, 3), (512, 3), (4096, 4)])
def test_the_tree_is_narrow_and_shallow_and_keeps_neighbours_together(hosts, depth):
    parents, paths = parents_of(range(hosts), 8), {None: ()}
    for host, parent in parents.items():
        paths[host] = (*paths[parent], host)
    assert list(parents) == list(range(hosts)) == sorted(parents, key=paths.get)
    assert max(Counter(parents.values()).values()) <= 8
    assert max(map(len, paths.values())) == depth


def test_a_branch_is_sent_the_commands_of_its_own_workers_alone():
    runs = [(0b0011, "both"), (0b0010, "second"), (0b0101, "across")]
    parcel = Parcel(1, 0, [(mask, encode(text)) for mask, text in runs], [], [], False)
    shares = parcel.split({"first": 0b0001, "second": 0b0010, "third": 0b0100, "idle": 0b1000})
    texts = {name: [decode(run) for _, run in decode(frames).runs] for name, frames in shares}
    assert texts == {"first": ["both", "across"], "second": ["both", "second"], "third": ["across"]}

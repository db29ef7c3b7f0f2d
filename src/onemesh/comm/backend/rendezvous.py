"""How processes that a launcher such as torchrun started find each other, through its store."""

import hashlib
import ipaddress
import json
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch.distributed as dist

from onemesh.collectives.calibration.file import calibration_file
from onemesh.comm.address import Address, address_towards, machine_id
from onemesh.comm.endpoint import Endpoint
from onemesh.comm.failure import CommError
from onemesh.errors import InputError
from onemesh.topology.detect import host_name
from onemesh.topology.readers import topology_files


def meet(store: dist.Store, rank: int, ranks: tuple[int, ...]) -> Endpoint:
    """An endpoint that knows all of `ranks`, which are its worker ids. Waits for all of them."""
    # The store outlives a destroyed group, and its keys with it.
    attempt = store.add(f"onemesh/{rank}", 1)

    def swap(name: str, value: Mapping[str, object]) -> list[dict[str, Any]]:
        store.set(f"onemesh/{attempt}/{name}/{rank}", json.dumps(value))
        return [json.loads(store.get(f"onemesh/{attempt}/{name}/{other}")) for other in range(len(ranks))]

    def swap_outcome(name: str, make: Callable[[], Mapping[str, object]]) -> list[dict[str, Any]]:
        """A rank that cannot go on says why, so that the others do not wait for it."""
        try:
            own = make()
        except (InputError, OSError) as error:
            swap(name, {"error": str(error)})
            raise
        outcomes = swap(name, own)
        for other, outcome in zip(ranks, outcomes):
            if "error" in outcome:
                raise CommError(f"Rank {other} could not join the group: {outcome['error']}")
        return outcomes

    places = swap_outcome("place", lambda: _place(store))
    if odd := [other for other, place in zip(ranks, places) if place["settings"] != places[0]["settings"]]:
        raise CommError(
            f"Ranks {odd} differ from rank {ranks[0]} in the files that ONEMESH_TOPOLOGY or "
            "ONEMESH_CALIBRATION name: all ranks need the same, or they would pick different schedules."
        )
    made: list[Endpoint] = []

    def open_endpoint() -> dict[str, object]:
        made.append(Endpoint(ranks[rank], bind=_bind(places, rank), noun="rank"))
        return asdict(made[0].address)

    try:
        addresses = swap_outcome("address", open_endpoint)
    except BaseException:
        for endpoint in made:
            endpoint.close()
        raise
    for fields in addresses:
        fields["mailbox"] = fields["mailbox"] and tuple(fields["mailbox"])
    made[0].add_peers({other: Address(**fields) for other, fields in zip(ranks, addresses)})
    return made[0]


def _place(store: dist.Store) -> dict[str, object]:
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    known_to_all = store.host if isinstance(store, dist.TCPStore) else os.environ.get("MASTER_ADDR")
    files = [*topology_files(), *filter(None, [calibration_file()])]
    return {
        "host": host_name(),
        "machine": machine_id(),
        "route": address_towards(known_to_all) if known_to_all else None,
        "settings": [hashlib.sha256(Path(path).read_bytes()).hexdigest() for path in files],
    }


def _bind(places: Sequence[Mapping[str, str | None]], rank: int) -> str | None:
    if len({(place["host"], place["machine"]) for place in places}) == 1:
        return None
    if len({place["machine"] for place in places}) == 1:
        return "127.0.0.1"
    # The store's own host may know it by a name that means loopback there.
    for place in (places[rank], *places):
        if (route := place["route"]) and not ipaddress.ip_address(route).is_loopback:
            return route if place is places[rank] else address_towards(route)
    return address_towards(os.uname().nodename)

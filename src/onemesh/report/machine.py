"""The report's section on a host: its GPUs, their links, and the NIC that is nearest to each."""

from onemesh.topology.machine import Machine


def machine_section(machine: Machine | None) -> dict[str, object] | None:
    if not (machine and machine.gpus):
        return None
    nics = machine.nics or ()
    nearest = [machine.nearest_nic(gpu) for gpu in range(len(machine.gpus))]
    return {
        "gpus": [
            {"name": gpu.name, "numa": gpu.numa, "nic": nic and nics.index(nic)}
            for gpu, nic in zip(machine.gpus, nearest)
        ],
        "nics": [{"name": nic.name, "bandwidth": nic.bandwidth} for nic in nics],
        "links": [[*pair, count] for pair, count in machine.links.items()],
        "switched": list(machine.switch_links.items()),
    }

"""The inside of a host."""


class Machine:
    """NUMA nodes, PCIe switches, GPUs and NICs."""

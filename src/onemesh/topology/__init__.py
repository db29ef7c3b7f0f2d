"""Racks, switches, hosts and devices."""

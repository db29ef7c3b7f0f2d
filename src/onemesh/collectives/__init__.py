"""Schedules as data, their verifier, cost model and simulator."""

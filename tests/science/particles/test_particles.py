import itertools

import numpy as np
import pytest
import torch

import onemesh as om

SPACING = (4 / 0.8442) ** (1 / 3)


def mesh_of(workers, device_type="cpu"):
    return om.init_device_mesh(device_type, (workers,))


def lennard_jones(r):
    r6 = r**-6
    return 24 * r6 * (2 * r6 - 1) / r, 4 * r6 * (r6 - 1)


def soft(r, a, b):
    return a.charge * b["charge"] * torch.exp(-r), a.spin[1] * b.spin[0] + r


def check_forces(particles, lengths, periodic, cutoff, tolerance=1e-10):
    """Against all pairs of all images."""
    forces, energies = particles.pair_forces(soft)
    x, charge, spin = (particles[name].numpy().astype(float) for name in ("positions", "charge", "spin"))
    expected_forces, expected_energies = np.zeros_like(x), np.zeros(len(x))
    for turns in itertools.product(*(range(-3, 4) if wraps else [0] for wraps in periodic)):
        apart = x[:, None] - x + np.multiply(turns, lengths)
        r = np.linalg.norm(apart, axis=2)
        near = (r < cutoff) & (r > 0)
        expected_forces += (
            (near * np.outer(charge, charge) * np.exp(-r) / (r + ~near))[..., None] * apart
        ).sum(1)
        expected_energies += (near * (np.outer(spin[:, 1], spin[:, 0]) + r)).sum(1) / 2
    np.testing.assert_allclose(forces, expected_forces, atol=tolerance)
    np.testing.assert_allclose(energies, expected_energies, atol=tolerance)


def gas(count, lengths, mesh, cutoff, periodic, dtype=np.float64):
    rng = np.random.default_rng(count)
    fields = {"charge": rng.integers(-2, 3, count), "spin": rng.random((count, 2))}
    positions = ((rng.random((count, len(lengths))) - 0.5) * lengths).astype(dtype)
    return om.Particles(positions, mesh, [(-x / 2, x / 2) for x in lengths], cutoff, periodic, fields)


def lattice(cells):
    basis = [[0, 0, 0], [0, 0.5, 0.5], [0.5, 0, 0.5], [0.5, 0.5, 0]]
    return SPACING * (np.indices((cells,) * 3).reshape(3, -1).T[:, None] + basis).reshape(-1, 3)


@pytest.mark.parametrize(
    ("workers", "count", "lengths", "periodic", "cutoff"),
    [
        (1, 40, [3, 4, 5], [True] * 3, 1.4),
        (3, 90, [3, 4, 5], [True, False, True], 1.0),
        (5, 60, [2, 9], [False] * 2, 3.0),
        (2, 12, [1, 3], [True] * 2, 1.7),  # several images of one particle, its own too
        (4, 2, [2], [True], 0.9),  # empty workers
        (2, 0, [2], [True], 0.5),
    ],
)
def test_forces_are_those_of_all_pairs(workers, count, lengths, periodic, cutoff, device_type):
    particles = gas(count, lengths, mesh_of(workers, device_type), cutoff, periodic)
    rng = np.random.default_rng(0)
    for stride in (0, 0.01, 0.01, 0.05, 0.05, 2):
        particles.positions += stride * rng.uniform(-1, 1, (count, len(lengths)))
        particles["charge"] += 1
        particles.bounce()
        check_forces(particles, lengths, periodic, cutoff)


def test_single_precision_and_a_lone_force():
    particles = gas(50, [3, 3], mesh_of(2), 1.0, True, np.float32)
    check_forces(particles, [3, 3], [True] * 2, 1.0, 1e-4)
    pair = om.Particles([[0.0, 1e9], [0.5, 1e9], [1e9, 0]], mesh_of(2), 1e9, 1, periodic=False)
    assert pair.pair_forces(lambda r: 4 * r).tolist() == [[-2, 0], [2, 0], [0, 0]]


def test_migration_keeps_each_particle_once_with_its_fields():
    fields = {
        "name": np.arange(8),
        "flag": np.arange(8) % 2 == 0,
        "state": np.arange(32).reshape(8, 2, 2) * 1j,
    }
    particles = om.Particles((np.arange(8) + 0.5)[:, None] / 8, mesh_of(4), 1, 0.1, fields=fields)
    names, corner = particles["name"], particles["state"][:, 0].imag[:, 1]
    particles.positions = np.array([0.8, 0.25, 1.0, -1e-20, 7.5, -0.375, 0.3, 0.9])[:, None]
    particles.migrate()
    assert particles.positions[:, 0].tolist() == [0.8, 0.25, 0, 0, 0.5, 0.625, 0.3, 0.9]
    assert particles.owners.tolist() == [3, 1, 0, 0, 2, 2, 1, 3]
    names += 1
    corner *= 0
    fields["state"][:, 0, 1] = 0
    for name, values in (fields | {"name": np.arange(1, 9)}).items():
        np.testing.assert_array_equal(particles[name], values)


def test_a_checkpoint_resumes_on_other_workers(tmp_path):
    saved, resumed = (gas(30, [3, 3], mesh_of(workers), 1.0, True) for workers in (2, 3))
    saved.positions *= -1
    saved["spin"] += 1
    om.save({"gas": saved}, tmp_path / "state")
    om.load({"gas": resumed}, tmp_path / "state")
    for name in saved:
        np.testing.assert_array_equal(resumed[name], saved[name])
    check_forces(resumed, [3, 3], [True] * 2, 1.0)


def test_walls():
    particles = om.Particles([[0.5], [0.5], [0.5]], mesh_of(2), 1, 0.1, False, {"v": [[1.0], [-1.0], [2.0]]})
    particles.positions += 0.875 * particles["v"]
    with pytest.raises(ValueError, match=r"particle 0 is at \[1.375\], outside the closed box"):
        particles.pair_forces(torch.exp)
    particles.bounce("v")
    assert particles.positions.tolist() == [[0.625], [0.375], [0.25]]
    assert particles["v"].tolist() == [[-1], [1], [2]]


def test_regions_follow_a_clump_weights_and_a_partition():
    particles = gas(600, [8, 8], mesh_of(4), 0.3, True)
    particles.positions = particles.positions * 0.3 + 1
    particles.migrate()
    assert particles.imbalance < 1.1
    weights = np.exp(2 * particles.positions.numpy()[:, 0])
    particles.rebalance(weights)
    assert (
        np.bincount(particles.owners, weights).max() < 1.1 * weights.sum() / 4 and particles.imbalance > 1.5
    )
    result = om.partition.rebalance(om.partition.hilbert(particles.positions, 4), weights)
    particles.migrate(result)
    assert particles.owners.tolist() == result.labels.tolist()
    particles.positions += 0.2
    check_forces(particles, [8, 8], [False] * 2, 0.3)


@pytest.mark.parametrize("workers", [1, 2, 4, 8])
def test_the_crystal_has_lammps_energy(workers):
    atoms = om.Particles(lattice(10), mesh_of(workers), 10 * SPACING, 2.5)
    forces, energies = atoms.pair_forces(lennard_jones)
    assert round(energies.mean().item(), 7) == -6.7733681 and forces.abs().max() < 1e-10
    assert atoms.pair_forces(lambda r: (0, 1))[1].sum() == 108_000


def test_a_melt_holds_its_energy_and_momentum():
    def shifted(r):  # so that a pair that crosses the cutoff takes no energy with it
        force, energy = lennard_jones(r)
        return force, energy - lennard_jones(2.5)[1]

    velocity = np.random.default_rng(0).normal(0, 3**0.5, (500, 3))
    atoms = om.Particles(lattice(5), mesh_of(2), 5 * SPACING, 2.5, fields={"v": velocity})
    (forces, energies), totals, first_owners = atoms.pair_forces(shifted), [], atoms.owners
    for step in range(300):
        if step % 50 == 0:
            totals.append((energies.mean() + 1.5 * atoms["v"].square().mean()).item())
        atoms["v"] += 0.002 * forces
        atoms.positions += 0.004 * atoms["v"]
        forces, energies = atoms.pair_forces(shifted)
        atoms["v"] += 0.002 * forces
    assert np.ptp(totals) < 0.01 and (atoms.owners != first_owners).any()
    np.testing.assert_allclose(atoms["v"].sum(0).numpy(), velocity.sum(0), atol=1e-8)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([[0, np.nan]], 1, 0.1), "particle 0 .* not finite"),
        (([[0, 0]], [1, 2, 3], 0.1), "box is"),
        (([[0, 0]], 1, 0), "cutoff must be positive"),
        (([[0, 0]], 1, 50), "ten images"),
        (([[0, 0]], 1, 0.1, True, {"mass": [1, 2]}), r"mass has shape \(2,\)"),
    ],
)
def test_mistakes_are_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        om.Particles(arguments[0], mesh_of(2), *arguments[1:])

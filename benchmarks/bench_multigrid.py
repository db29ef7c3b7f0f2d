"""The time to a solution with `preconditioner="amg"` on 2 workers, against PyAMG's own CG. Also `A.update`."""

import numpy as np
import pyamg
import scipy.sparse
from harness import bound, medians, report
from scipy.spatial import Delaunay

import onemesh as om

SIDE = 700


def unstructured(side):
    """Linear elements on scattered points, numbered strip by strip, with the outermost ones fixed."""
    points = (np.indices((side + 2,) * 2).reshape(2, -1).T + 0.5).astype(float)
    inside = np.flatnonzero(((points > 1) & (points < side + 1)).all(1))
    points[inside] += np.random.default_rng(0).uniform(-0.45, 0.45, (len(inside), 2))
    inside = inside[np.lexsort((points[inside, 1], points[inside, 0] // 8))]
    z, triangles = points @ [1, 1j], Delaunay(points).simplices
    edges = z[triangles[:, [2, 0, 1]]] - z[triangles[:, [1, 2, 0]]]
    areas = abs((edges[:, 0].conj() * edges[:, 1]).imag) / 2
    stiffness = (edges[:, :, None].conj() * edges[:, None, :]).real / (4 * areas[:, None, None])
    places = np.repeat(triangles, 3, axis=1).ravel(), np.tile(triangles, 3).ravel()
    matrix = scipy.sparse.csr_array((stiffness.ravel(), places))[inside][:, inside].sorted_indices()
    matrix.indptr, matrix.indices = matrix.indptr.astype(np.int32), matrix.indices.astype(np.int32)
    return matrix


def compare(case, matrix, mesh):
    b = np.random.default_rng(0).normal(size=matrix.shape[0])

    def ours(A=None):
        A = A or om.sparse.distribute(matrix, mesh, "block")
        return om.sparse.cg(A, b, 1e-8, "amg").x.numpy()

    def theirs(solver):
        return solver.solve(b, tol=1e-8, accel="cg", maxiter=500)

    A = om.sparse.distribute(matrix, mesh, "block")
    builders = {"classical": pyamg.ruge_stuben_solver, "aggregation": pyamg.smoothed_aggregation_solver}
    solvers = {name: build(matrix) for name, build in builders.items()}
    expected = theirs(solvers["classical"])
    np.testing.assert_allclose(ours(A), expected, atol=1e-5 * abs(expected).max())
    solves = {name: lambda solver=solver: theirs(solver) for name, solver in solvers.items()}
    seconds = medians({"ours": lambda: ours(A)} | solves, rounds=3, warmup=0)
    best = min(solves, key=seconds.get)
    report(f"{case}, to 1e-8: the solve", f"PyAMG ({best}) with CG", seconds["ours"], seconds[best], 1.5)
    wholes = {name: lambda build=build: theirs(build(matrix)) for name, build in builders.items()}
    seconds = medians({"ours": ours} | wholes, rounds=3, warmup=0)
    best = min(wholes, key=seconds.get)
    report(f"{case}, with all set-up", f"PyAMG ({best}) with CG", seconds["ours"], seconds[best], 0.8)

    x, doubled = A.vector(b), 2 * matrix
    calls = {"product": lambda: A @ x, "update": lambda: A.update(doubled)}
    seconds = medians(
        {name: lambda call=call: (call(), om.synchronize()) for name, call in calls.items()}, rounds=15
    )
    np.testing.assert_allclose((A @ x).numpy(), doubled @ b, atol=1e-9)
    products = seconds["update"] / seconds["product"]
    bound(f"{case}: `A.update`, in products", f"{products:.1f}", "10", products <= 10)
    calls = {
        "ours": lambda: ([A @ x for _ in range(20)], om.synchronize()),
        "SciPy": lambda: [doubled @ b for _ in range(20)],
    }
    seconds = medians(calls, rounds=5)
    report(f"{case}: a product", "SciPy", seconds["ours"] / 20, seconds["SciPy"] / 20, None)


def iterations():
    counts = []
    for side, workers in [(100, 1), (100, 4), (1000, 1), (1000, 4)]:
        A = om.sparse.distribute(
            pyamg.gallery.poisson((side, side)), om.init_device_mesh("cpu", (workers,)), "block"
        )
        solution = om.sparse.cg(A, np.random.default_rng(0).normal(size=side**2), 1e-8, "amg")
        assert solution.converged
        counts.append(solution.iterations)
    met = max(counts) <= 2 * min(counts)
    bound(
        "Iterations from 100² to 1,000², on 1 and 4 workers",
        f"{min(counts)} to {max(counts)}",
        "at most double",
        met,
    )


def main():
    mesh = om.init_device_mesh("cpu", (2,))
    compare(f"Poisson, {SIDE}²", pyamg.gallery.poisson((SIDE, SIDE), format="csr"), mesh)
    compare(f"An unstructured mesh of {SIDE}² points", unstructured(SIDE), mesh)
    iterations()


if __name__ == "__main__":
    main()

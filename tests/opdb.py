"""Runs PyTorch's own op samples on split inputs, and compares with plain torch.

`python -m tests.opdb --write` (or `make ops`) runs every float32 sample and rewrites the table in docs/ops.md.
"""

import argparse
import contextlib
import random
import re
import sys
import warnings
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

import onemesh as om

NATIVE, FALLBACK, ERROR, WRONG = VERDICTS = ("no fallback", "by fallback", "error", "silently wrong")
SIDES = {"first": 0, "last": -1}
UNINITIALISED = {"empty_like", "new_empty", "new_empty_strided"}
TOLERANCES = {torch.float16: 1e-2, torch.bfloat16: 4e-2, torch.float64: 1e-7, torch.complex128: 1e-7}
PAGE = Path(__file__).parent.parent / "docs" / "ops.md"
TABLE_HEADING = "## PyTorch's own samples"


@dataclass(frozen=True)
class Setting:
    dtype: torch.dtype = torch.float32
    others: str = "replicated"  # the tensors beside the input: or "plain", or "split"
    form: str = "function"  # or "inplace", or "out"
    order: int = 0  # of the derivatives that are compared too
    samples: int | None = None  # at most this many for each op, chosen by `seed`
    seed: int = 0


@dataclass
class Outcome:
    """The worst that an op's samples showed, for one split dimension."""

    verdict: str = NATIVE
    reason: str = ""
    fallbacks: list = field(default_factory=list)

    def note(self, verdict, reason):
        if VERDICTS.index(verdict) > VERDICTS.index(self.verdict):
            self.verdict, self.reason = verdict, reason


class Draws(TorchDispatchMode):
    """Notices random numbers being drawn, even where the sample seeds the generator and restores it."""

    seen = False

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        before = torch.get_rng_state() if torch.Tag.nondeterministic_seeded in func.tags else None
        result = func(*args, **(kwargs or {}))
        self.seen |= before is not None and not torch.equal(before, torch.get_rng_state())
        return result


def name_of(info):
    return f"{info.name}.{info.variant_test_name}".rstrip(".")


def is_dense(leaf):
    return torch.is_tensor(leaf) and leaf.layout == torch.strided


def applies(info, setting):
    dtypes = info.supported_backward_dtypes("cpu") if setting.order else info.supported_dtypes("cpu")
    has_form = {"function": True, "inplace": info.inplace_variant, "out": info.supports_out}[setting.form]
    has_order = [True, info.supports_autograd, info.supports_gradgrad][setting.order]
    return setting.dtype in dtypes and has_form and has_order and info.name not in UNINITIALISED


def run(info, sample, setting, place_input, place_other, outs=()):
    """Everything that a call gives or changes, with its derivatives."""

    def copy(place):
        def convert(leaf):
            if not is_dense(leaf):
                return leaf
            return place(leaf.detach().clone()).requires_grad_(leaf.requires_grad)

        return convert

    first = tree_map(copy(place_input), sample.input)
    args, kwargs = tree_map(copy(place_other), (sample.args, sample.kwargs))
    tensors = [leaf for leaf in tree_leaves((first, args, kwargs)) if is_dense(leaf)]
    if setting.form == "out" and outs:
        outs = [place_input(torch.zeros_like(out)) for out in outs]
        kwargs = {**kwargs, "out": outs[0] if len(outs) == 1 else tuple(outs)}
    result = (info.inplace_variant if setting.form == "inplace" else info.op)(first, *args, **kwargs)
    found = list(tree_leaves(result))
    if not setting.order:
        return [*found, *outs, *tensors]
    wanted = [tensor for tensor in tensors if tensor.requires_grad]
    level = tree_leaves(sample.output_process_fn_grad(result))
    for order in range(setting.order):
        level = [leaf for leaf in level if is_dense(leaf) and leaf.requires_grad]
        if not level or not wanted:
            break
        generator = torch.Generator().manual_seed(order)
        weights = [place_input(torch.randn(y.shape, dtype=y.dtype, generator=generator)) for y in level]
        more = order + 1 < setting.order
        level = torch.autograd.grad(level, wanted, weights, create_graph=more, materialize_grads=True)
        found += level
    return found


def cases(info, setting):
    """The samples that have a dense input and a fixed answer, with their `out` tensors and that answer."""
    torch.manual_seed(setting.seed)
    samples = list(info.sample_inputs("cpu", setting.dtype, requires_grad=bool(setting.order)))
    if setting.samples:
        random.Random(setting.seed).shuffle(samples)
        samples.sort(key=lambda s: not any(is_dense(x) and x.numel() > 1 for x in tree_leaves(s.input)))
    found = []
    for sample in samples:
        if len(found) == setting.samples:
            break
        if not any(map(is_dense, tree_leaves(sample.input))):
            continue
        # torch refuses some: they are for a GPU or for another form, or read memory around their input.
        with contextlib.suppress(RuntimeError, TypeError, ValueError, AssertionError):
            with Draws() as draws:
                run(info, sample, Setting(), same, same)
            outs = []
            if setting.form == "out":
                outs = tree_leaves(info.op(sample.input, *sample.args, **sample.kwargs))
            if not draws.seen:
                found.append((sample, outs, run(info, sample, setting, same, same, outs)))
    return found


def same(tensor):
    return tensor


def difference(ours, expected):
    if len(ours) != len(expected):
        return f"{len(ours)} results, not {len(expected)}"
    for place, (a, b) in enumerate(zip(ours, expected)):
        if not torch.is_tensor(b):
            if torch.is_tensor(a) or (a != b and (a == a or b == b)):
                return f"result {place} is {a}, not {b}"
            continue
        close = TOLERANCES.get(b.dtype, 1e-4) if b.is_floating_point() or b.is_complex() else 0
        # In a half type, the rounding of large terms shows in small sums.
        scale = b.detach().nan_to_num(0, 0, 0).abs().max().item() if close > 1e-3 and b.numel() else 1
        try:
            torch.testing.assert_close(a, b.detach(), rtol=close, atol=close * max(scale, 1), equal_nan=True)
        except (AssertionError, TypeError) as error:
            return f"result {place}: {' '.join(str(error).split())}"
    return None


def fetched(results):
    futures = [x.to_torch_async() if isinstance(x, om.Tensor) else None for x in results]
    return [x if future is None else future.result() for x, future in zip(results, futures)]


def judge(info, setting, mesh):
    """An outcome for each side, or nothing if the op has no sample to run."""
    outcomes = {}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        found = cases(info, setting) if applies(info, setting) else []
        for side, dim in SIDES.items() if found else ():

            def split(x, dim=dim):
                return om.distribute_tensor(x, mesh, [om.Shard(dim)] * mesh.ndim if x.ndim else None)

            other = {"replicated": lambda x: om.distribute_tensor(x, mesh), "plain": same, "split": split}
            outcome = outcomes[side] = Outcome()
            with om.profile() as profile:
                for sample, outs, expected in found:
                    try:
                        results = run(info, sample, setting, split, other[setting.others], outs)
                        ours = fetched(results)
                    except Exception as error:
                        cause = " ".join(str(error).split())[:300]
                        outcome.note(ERROR, f"{type(error).__name__}: {cause} ({sample.summary()})")
                        with contextlib.suppress(om.WorkerError):
                            om.synchronize()
                    else:
                        if wrong := difference(ours, expected):
                            outcome.note(WRONG, f"{wrong} ({sample.summary()})")
                        elif type(results[0]) is torch.Tensor and results[0].numel() > 1:
                            outcome.note(FALLBACK, "the result was computed by the controller")
            outcome.fallbacks = profile.fallbacks
            if profile.fallbacks:
                outcome.note(FALLBACK, ", ".join(profile.fallbacks))
    return outcomes


def worst(outcomes):
    return max(outcomes.values(), key=lambda outcome: VERDICTS.index(outcome.verdict))


def summary(results):
    columns = [Counter(outcomes[side].verdict for outcomes in results.values()) for side in SIDES]
    columns.append(Counter(worst(outcomes).verdict for outcomes in results.values()))
    lines = ["| Ops | First dimension | Last dimension | Worse of the two |", "|---|--:|--:|--:|"]
    for verdict in VERDICTS:
        cells = (f"{counts[verdict]} ({counts[verdict] / len(results):.1%})" for counts in columns)
        title = f"right, {verdict}" if verdict in (NATIVE, FALLBACK) else verdict
        lines.append(f"| {title} | {' | '.join(cells)} |")
    return "\n".join(lines)


def write_page(results):
    native = sorted(name for name, outcomes in results.items() if worst(outcomes).verdict == NATIVE)
    rows = [
        f"| `{name}` | {' | '.join(outcome.verdict for outcome in outcomes.values())} |"
        for name, outcomes in sorted(results.items())
        if name not in native
    ]
    parts = [
        PAGE.read_text().partition(TABLE_HEADING)[0] + TABLE_HEADING,
        f"`make ops` writes this section. It runs every float32 sample of {len(results)} ops in the `op_db` of torch "
        f"{torch.__version__.partition('+')[0]} on 3 CPU workers, with the input split along its first and, "
        "separately, its last dimension, and the other tensors replicated. An op counts by its worst sample. "
        "Calls that draw random numbers, return uninitialised memory or have no dense input are left out.",
        summary(results),
        "### Ops that fall back on some sample",
        "\n".join(["| Op | First dimension | Last dimension |", "|---|---|---|", *rows]),
        "### Ops that are right with no fallback",
        ", ".join(f"`{name}`" for name in native),
    ]
    PAGE.write_text("\n\n".join(parts) + "\n")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ops", nargs="*", help="regular expressions for whole op names; by default all")
    parser.add_argument("--samples", type=int, help="at most this many for each op")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--dtype", type=lambda name: getattr(torch, name), default=torch.float32)
    parser.add_argument("--others", choices=["replicated", "plain", "split"], default="replicated")
    parser.add_argument("--form", choices=["function", "inplace", "out"], default="function")
    parser.add_argument("--order", type=int, choices=[0, 1, 2], default=0, help="of the derivatives to check")
    parser.add_argument("--mesh", type=int, nargs="+", default=[3])
    parser.add_argument("--write", action="store_true", help="rewrite the table in docs/ops.md")
    options = parser.parse_args()
    setting = Setting(*(getattr(options, name) for name in Setting.__dataclass_fields__))
    if options.write and (options.ops or setting != Setting() or options.mesh != [3]):
        parser.error("--write is for the full run: give no other argument")
    torch.set_num_threads(1)
    mesh, results = om.init_device_mesh("cpu", tuple(options.mesh)), {}
    for info in op_db:
        name = name_of(info)
        chosen = any(re.fullmatch(pattern, name) for pattern in options.ops or [".*"])
        if chosen and (outcomes := judge(info, setting, mesh)):
            results[name] = outcomes
            if (outcome := worst(outcomes)).verdict != NATIVE:
                print(f"{outcome.verdict}: {name}: {outcome.reason}", flush=True)
    if not results:
        parser.error("no op has a sample for these arguments")
    print(summary(results))
    if options.write:
        write_page(results)
    return any(worst(outcomes).verdict in (ERROR, WRONG) for outcomes in results.values())


if __name__ == "__main__":
    sys.exit(main())

"""What the rule checker runs. Between them, the cases must reach every op that has a rule.

A case is a function and its inputs: a shape stands for random numbers. On 3 workers, a dimension of 2 leaves
one worker empty, and one of 4 or 5 is uneven.
"""

import math
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import linalg, tensor

aten = torch.ops.aten


class Case(NamedTuple):
    function: object
    given: tuple
    gradients: bool

    def inputs(self):
        """Distinct multiples of 1/64, to which the pieces of a `Partial` add up exactly."""
        generator = torch.Generator().manual_seed(0)

        def numbers(shape):
            count = math.prod(shape)
            steps = torch.randperm(max(count, 128), generator=generator)[:count]
            return ((steps - max(count, 128) // 2) / 64 + 1 / 128).view(shape)

        return [x if torch.is_tensor(x) else numbers(x) for x in self.given]


def case(function, *given):
    return Case(function, given, True)


def forward(function, *given):
    return Case(function, given, False)


# Torch 2.14 no longer has it.
old_cholesky = torch.cholesky if hasattr(torch.ops.aten, "cholesky") else torch.linalg.cholesky


def each(*functions):
    return lambda *inputs: [function(*inputs) for function in functions]


def on_copy(method, *args, **kwargs):
    """An in-place method on a copy of the first input, with the other inputs after `args`."""
    return lambda x, *inputs: getattr(x.clone(), method)(*args, *inputs, **kwargs)


def both_forms(method, *args, **kwargs):
    return each(
        lambda x, *rest: getattr(x, method)(*args, *rest, **kwargs), on_copy(f"{method}_", *args, **kwargs)
    )


M, ROW = (2, 5), (7,)
NAN, INF = math.nan, math.inf
SPECIAL = tensor([[1.0, NAN, -INF, 3, NAN], [-INF, -INF, 2, 2, -0.0]])
TIES = tensor([[3.0, 7, 0, 7, 0], [3, 1, 1, 7, 1]])
RUNS = tensor([4, 4, 1, 1, 1, 4, 0, 2])
MASK = tensor([[True, False, False, True, True], [False, False, True, False, True]])
PICKS = tensor([[4, 0, 4, 2], [1, 3, 0, 0]])
DISTINCT = tensor([[4, 0, 3, 2], [1, 3, 0, 2]])
SOME, TWICE = tensor([4, 0, 2]), tensor([4, 0, 4, 2])
LABELS = tensor([1, 3, 0, 3, 2])
MATRICES = torch.rand(4, 3, 3, generator=torch.Generator().manual_seed(0)) + 3 * torch.eye(3)
DEFINITE = MATRICES @ MATRICES.mT
LU = linalg.lu_factor(MATRICES)
LDL = linalg.ldl_factor(DEFINITE)

REDUCTIONS = {
    "sum": case(lambda x: (x.sum(), x.sum(1), x.sum((0, 2), keepdim=True)), (2, 4, 3)),
    "nansum": case(lambda x: x.nansum(1), SPECIAL),
    "mean": case(lambda x: (x.mean(), x.mean(1)), M),
    "prod": case(lambda x: (x.prod(), x.prod(1)), M),
    "count": forward(lambda x: (x.count_nonzero(), aten.count_nonzero(x, [1])), TIES),
    "extremes": forward(lambda x: (x.max(), x.min(), x.amax(1), x.amin(0), x.aminmax(dim=1)), SPECIAL),
    "arg": case(lambda x: (x.argmax(), x.argmin(1), x.max(1), x.min(0, keepdim=True)), TIES),
    "arg_of_nan": forward(lambda x: (x.argmin(), x.argmax(1), x.max(1), x.min(1)), SPECIAL),
    "any": forward(lambda x: (x.any(), x.any(1), x.any((0, 1)), aten._is_any_true(x)), MASK),
    "all": forward(lambda x: (x.all(), x.all(0), x.all((1,)), aten._is_all_true(x)), MASK),
    "logsumexp": case(lambda x: (x * 64).logsumexp(1), M),
    "variance": case(lambda x: (x.var(), x.std(1), torch.var_mean(x, 0), torch.std_mean(x, correction=0)), M),
    "norm": case(lambda x: (x.norm(), x.norm(3, 0), x.norm(INF, 1), x.norm(0, 1), x.norm(-1, 1)), M),
    "old_norm": forward(
        each(
            aten.norm,
            lambda x: aten.norm(x, 1, [1]),
            lambda x: aten.norm(x, 3, dtype=torch.float64),
            lambda x: aten.norm(x, 2, [0], True, dtype=torch.float64),
        ),
        M,
    ),
    "dist": case(torch.dist, M, (5,)),
    "renorm": case(lambda x: x.renorm(2, 1, 0.5), M),
    "cumsum": case(lambda x: (x.cumsum(1), x.cumprod(1), x.logcumsumexp(1)), M),
    "cummax": forward(lambda x, y: (x.cummax(1), y.cummin(1)), TIES, SPECIAL),
    "softmax": case(lambda x: ((x * 64).softmax(1), x.log_softmax(0), aten._safe_softmax(x, 1)), M),
}

ORDER = {
    "sort": case(lambda x: (x.sort(1), x.sort(dim=0, stable=True, descending=True)), TIES),
    "sort_a_row": forward(
        lambda x, y: (x.sort(stable=True), y.sort(stable=True, descending=True)), RUNS, SPECIAL.flatten()
    ),
    "topk": case(lambda x, row: (x.topk(1), x.topk(4, largest=False), row.topk(2), row.topk(6)), M, ROW),
    "median": case(lambda x, row: (x.median(), x.median(1), row.median(0), row.kthvalue(2)), M, ROW),
    "median_of_nan": forward(lambda x: (x.median(0), x.nanmedian(), x.nanmedian(0)), SPECIAL[0]),
    "mode": forward(lambda x: x.mode(1).values, TIES),
    "searchsorted": forward(
        lambda rows, x: (torch.searchsorted(rows, x, right=True), torch.searchsorted(rows[0], 3.0)),
        TIES.sort().values,
        TIES[:, :4],
    ),
    "sorter": forward(
        lambda rows, x, order: torch.searchsorted(rows, x, sorter=order), TIES, M, TIES.argsort()
    ),
    "bucketize": forward(
        lambda x, edges: (torch.bucketize(x, edges), torch.bucketize(0.5, edges)), M, torch.linspace(-1, 1, 5)
    ),
    "isin": forward(
        lambda x, y: (torch.isin(x, y, invert=True), torch.isin(x, 4), torch.isin(2, y)), PICKS, SOME
    ),
    "unique": forward(lambda x: (x.unique(True, True, True), x.unique_consecutive(True, True)), RUNS),
    "bincount": forward(lambda x, w: (x.bincount(), x.bincount(w, 7)), RUNS, (8,)),
    "histc": forward(lambda x: (x.histc(4), x.histc(3, -0.5, 1)), M),
    "histogram": forward(
        lambda x, w: (x.histogram(4, weight=w), x.histogram(tensor([-1, 0, 0.5]), density=True)), M, M
    ),
}

INDEXING = {
    "gather": case(lambda x, i: (x.gather(1, i), x.gather(1, i[:1])), M, PICKS),
    "index_select": case(lambda x, i: x.index_select(1, i), M, TWICE),
    "index": case(
        lambda x, i: (x[:, i], x[i % 2, :, -1 - i % 3], aten._unsafe_index(x, [None, i])), (2, 5, 3), PICKS
    ),
    "index_put": case(
        lambda x, i, y: (aten.index_put(x, [None, i], y), aten._unsafe_index_put(x, [None, i], y)),
        M,
        SOME,
        (2, 3),
    ),
    "index_put_": case(
        lambda x, i, y: x.clone().index_put_((i % 2, i - 5), y, True), M, PICKS.repeat(1, 2), (2, 8)
    ),
    "index_put_impl": forward(lambda x, i, y: aten._index_put_impl_(x.clone(), [None, i], y), M, SOME, (3,)),
    "take": case(torch.take, M, PICKS * 2 - 5),
    "put": case(both_forms("put", accumulate=True), M, TWICE * 2 - 1, (2, 2)),
    "scatter": case(both_forms("scatter", 1), M, DISTINCT, (2, 4)),
    "scatter_a_part": forward(both_forms("scatter", 1), (3, 5), DISTINCT, M),
    "scatter_a_number": forward(
        each(both_forms("scatter", 1, value=2.0), both_forms("scatter", 1, value=2.0, reduce="add")), M, PICKS
    ),
    "scatter_multiply": forward(both_forms("scatter", 1, reduce="multiply"), M, PICKS, (2, 4)),
    "scatter_add": case(both_forms("scatter_add", 1), M, PICKS.repeat(1, 2), (2, 8)),
    "scatter_reduce": case(
        both_forms("scatter_reduce", 1, reduce="amax", include_self=False), M, PICKS, (2, 4)
    ),
    "index_add": case(both_forms("index_add", 1, alpha=2), M, RUNS, (2, 8)),
    "index_copy": case(both_forms("index_copy", 1), M, SOME, (2, 3)),
    "index_fill": case(
        each(both_forms("index_fill", 1), lambda x, i, _: both_forms("index_fill", 1, value=2)(x, i)),
        M,
        SOME,
        (),
    ),
    "index_reduce": case(both_forms("index_reduce", 1, reduce="mean"), M, TWICE, (2, 4)),
    "nonzero": forward(lambda x: (x.nonzero(), x.nonzero_static(size=7), x.nonzero_static(size=2)), MASK),
    "mask": case(
        lambda x, m: (x[m], x[:, m[0]], x[m[:, 0], SOME], x[..., 0].masked_select(m[0])), (2, 5, 2), MASK
    ),
    "put_by_mask": case(
        lambda x, m, y: (x.index_put((m,), y), x.clone().index_put_((m,), y[0], True)),
        (2, 5, 2),
        MASK,
        (5, 2),
    ),
    "masked_scatter": case(torch.masked_scatter, M, MASK, (2, 4)),
    "masked_fill": case(
        each(both_forms("masked_fill"), lambda x, m, _: both_forms("masked_fill", value=2)(x, m)),
        M,
        MASK[0],
        (),
    ),
    "repeat_interleave": case(lambda x, n: x.repeat_interleave(n, 1), M, LABELS),
    "unsafe_masked": case(lambda x, m: aten._unsafe_masked_index(x, m, [None, LABELS * 2 - 1], 3), M, MASK),
    "embedding": case(lambda w, i: F.embedding(i, w, padding_idx=1, scale_grad_by_freq=True), (5, 2), PICKS),
    "embedding_renorm": forward(lambda w, i: F.embedding(i, w.clone(), max_norm=0.5), (5, 2), TWICE),
    "one_hot": forward(F.one_hot, PICKS),
    **{
        f"embedding_bag_{mode}": case(
            partial(F.embedding_bag, mode=mode, padding_idx=2), RUNS, (5, 2), tensor([0, 3, 3, 7])
        )
        for mode in ("mean", "max")
    },
    "embedding_bag_sum": case(
        lambda w, i, f: F.embedding_bag(i, w, mode="sum", per_sample_weights=f), (5, 2), PICKS, (2, 4)
    ),
    "embedding_bag_forward": forward(
        lambda w, i: F.embedding_bag(i, w, tensor([0, 5, 8]), include_last_offset=True), (5, 2), RUNS
    ),
}


def _losses(function, *given):
    return case(each(*(partial(function, reduction=how) for how in ("none", "mean"))), *given)


CHANCES = (TIES + 1) / 16
LOSSES = {
    "mse": case(each(F.mse_loss, partial(F.mse_loss, reduction="sum")), M, M),
    "smooth_l1": _losses(partial(F.smooth_l1_loss, beta=0.5), M, M),
    "huber": _losses(F.huber_loss, M, M),
    "soft_margin": _losses(
        lambda x, m, reduction: F.soft_margin_loss(x, m * 2.0 - 1, reduction=reduction), M, MASK
    ),
    "binary": _losses(partial(F.binary_cross_entropy, weight=CHANCES[0]), CHANCES, CHANCES.flip(1)),
    "with_logits": _losses(partial(F.binary_cross_entropy_with_logits, pos_weight=CHANCES[1]), M, CHANCES),
    "nll": _losses(partial(F.nll_loss, weight=CHANCES[0, :4], ignore_index=0), (5, 4), LABELS),
    "nll2d": _losses(F.nll_loss, (2, 5, 2, 2), PICKS.view(2, 2, 2)),
    "multi_margin": _losses(F.multi_margin_loss, (5, 4), LABELS),
    "multilabel_margin": _losses(F.multilabel_margin_loss, (2, 4), tensor([[3, 0, -1, 1], [1, -1, 0, 0]])),
    "ctc": case(
        lambda x, y: F.ctc_loss(x.log_softmax(2), y, [5, 4, 5, 3], [2, 1, 1, 1]), (5, 4, 5), LABELS + 1
    ),
}

PRODUCTS = {
    "mm": case(lambda a, b: (a @ b, a @ b[:, 0], a[0] @ b[:, 0], a[0].vdot(b[:, 1])), (2, 4), (4, 5)),
    "bmm": case(torch.bmm, (2, 4, 2), (2, 2, 3)),
    "int_mm": forward(torch._int_mm, PICKS.char(), DISTINCT.T.char().contiguous()),
    "addmm": case(lambda c, a, b: (c.addmm(a, b, beta=0.5), c.addmv(a, b[:, 0])), (2,), (2, 4), (4, 2)),
    "addbmm": case(each(torch.addbmm, torch.baddbmm), (3,), (2, 4, 2), (2, 2, 3)),
    "addr": case(torch.addr, M, (2,), (5,)),
    "addmm_activation": forward(aten._addmm_activation, (2,), (2, 4), (4, 2)),
    "bilinear": case(F.bilinear, (4, 2), (4, 3), (2, 2, 3)),
    "grouped_mm": case(
        lambda a, b: torch._grouped_mm(a, b, tensor([4, 8], dtype=torch.int32)), (8, 4), (2, 4, 4)
    ),
    "cross": case(linalg.cross, (4, 3), (1, 3)),
    "cdist": case(lambda a, b: (torch.cdist(a, b, 3), aten._euclidean_dist(a, b)), (2, 4, 2), (2, 5, 2)),
    "det": case(
        each(linalg.det, linalg.slogdet, linalg.inv, linalg.pinv, linalg.qr, linalg.lu, linalg.matrix_exp),
        MATRICES,
    ),
    "spectra": forward(
        each(linalg.svd, linalg.svdvals, linalg.eigh, linalg.eig, aten._linalg_eigvals), MATRICES.triu()
    ),
    "cholesky": forward(
        each(linalg.cholesky, old_cholesky, torch.cholesky_inverse, linalg.ldl_factor), DEFINITE
    ),
    "solve": case(
        lambda a, b: (linalg.solve(a, b), linalg.solve(a, b[..., 0]), linalg.solve(a[0], b)),
        MATRICES,
        (4, 3, 2),
    ),
    "solve_one_right_side": case(linalg.solve, MATRICES[:, :2, :2], (2, 2)),
    "triangular": forward(
        lambda a, b: (linalg.solve_triangular(a, b, upper=True), b.triangular_solve(a), b.cholesky_solve(a)),
        MATRICES,
        (3, 2),
    ),
    "lu": forward(
        lambda a, p, b: (linalg.lu_solve(a, p, b), torch.lu_unpack(a, p), linalg.lu_factor(a)), *LU, (4, 3, 2)
    ),
    "ldl": forward(linalg.ldl_solve, *LDL, (4, 3, 2)),
    "householder": forward(
        lambda a, t, b: (linalg.householder_product(a, t), a.ormqr(t, b)), MATRICES, (4, 3), (4, 3, 2)
    ),
    "fft": case(
        each(torch.fft.fft, torch.fft.rfft2, partial(torch.fft.irfft2, norm="ortho"), torch.fft.ifft2), (4, 5)
    ),
}

ELEMENTS = {
    "activations": case(
        each(
            F.elu,
            F.hardshrink,
            F.hardsigmoid,
            F.hardswish,
            F.hardtanh,
            F.leaky_relu,
            F.softplus,
            F.softshrink,
            F.logsigmoid,
            F.rrelu,
        ),
        M,
    ),
    "prelu": case(F.prelu, M, (5,)),
    "glu": case(F.glu, (2, 4)),
    "weight_norm": case(torch._weight_norm, (4, 2), (4, 1)),
    "binary_ops": case(each(torch.complex, torch.polar, torch.rsub, lambda a, b: aten.rsub(a, 2)), M, (5,)),
    "floor_divide": forward(
        each(
            torch.floor_divide,
            aten._add_relu,
            lambda a, b: (aten.floor_divide.Scalar(a, 2), aten._add_relu(a, 1)),
        ),
        M,
        (5,),
    ),
    "gamma_gradients": forward(
        lambda a, b: (aten._standard_gamma_grad(a, b), aten._dirichlet_grad(a, b, b + 1)), CHANCES, CHANCES
    ),
    "copy": forward(
        each(on_copy("copy_"), aten.copy, lambda x, y: (x.double(), x.clone().zero_(), aten.zero(x))), M, (5,)
    ),
    "fill": forward(
        lambda x, y: (x.clone().fill_(y), x.clone().fill_(2), aten.fill(x, y), aten.fill(x, 2)), M, ()
    ),
    "like": forward(
        each(
            lambda x: torch.empty_like(x).shape,
            torch.zeros_like,
            torch.ones_like,
            partial(torch.full_like, fill_value=3),
        ),
        M,
    ),
    "new": forward(
        lambda x: (
            x.new_empty(2, 3).shape,
            x.new_zeros(2, 3),
            x.new_ones(4),
            x.new_full(M, 2),
            x.new_empty_strided(M, (1, 2)).shape,
        ),
        M,
    ),
}

PATTERNS = {
    "triangles": case(each(both_forms("tril", 1), both_forms("triu", -1), torch.trace), (4, 5)),
    "diagonal": case(lambda x: (x.diagonal(1), x.diag_embed(-1, 0, 2)), (4, 5)),
    "scatter_views": case(
        lambda x, y: (
            x.diagonal_scatter(y, 1),
            x.select_scatter(y, 1, -2),
            x.slice_scatter(y[:, None], 1, 2, 3),
        ),
        (4, 5),
        (4,),
    ),
    "block_diag": case(torch.block_diag, M, (2,)),
    "repeat": case(lambda x: (x.repeat(2, 1, 3), x[:1].repeat(2, 1), x.rot90(), x.rot90(2)), M),
    "shuffles": case(
        lambda x: (F.pixel_shuffle(x, 2), F.pixel_unshuffle(x, 2), F.channel_shuffle(x, 2)), (2, 4, 2, 4)
    ),
    "join": case(lambda a, b: (torch.cat([a, b, a], 1), torch.stack([a, b], 1)), M, M),
    "chunk_cat": forward(lambda a, b: aten._chunk_cat([a, b], 0, 2), M, (3, 2)),
    "views": case(
        lambda x: (
            x.view(10, 2),
            x.permute(2, 0, 1),
            x.transpose(0, 2),
            x[0].t(),
            x[:, 1::2],
            x.expand(2, 2, 5, 2),
            x.unfold(1, 2, 2),
        ),
        (2, 5, 2),
    ),
    "ones": case(lambda x: (x.squeeze(), x.squeeze(1), x.squeeze((0, 1)), x.unsqueeze(0)), (2, 1, 4)),
    "aliases": forward(
        lambda x: (
            aten._unsafe_view(x, [10]),
            aten._reshape_alias(x, [2, 1, 5], [5, 5, 1]),
            x.view(torch.int32),
            aten._neg_view(x),
        ),
        M,
    ),
    "complex": case(lambda x: torch.view_as_real(torch.view_as_complex(x).conj() * 2), (5, 2)),
    "shifts": case(lambda x: (x.flip(1), x.roll((1, -2), (0, 1)), F.pad(x, (2, -1, 0, 1), value=3)), M),
}

IMAGES = {1: (2, 2, 7), 2: (2, 2, 5, 4), 3: (2, 1, 4, 2, 5)}


def _windows(n):
    def call(name, *args, **kwargs):
        return lambda x: getattr(F, name.format(n))(x, *args, **kwargs)

    smooth = {1: ["linear"], 2: ["bilinear", "bicubic"], 3: ["trilinear"]}[n]
    size = [3, 7, 4][:n]
    return {
        f"pad{n}d": case(
            each(*(call("pad", [1] * 2 * n, mode) for mode in ("reflect", "replicate"))), IMAGES[n]
        ),
        f"pool{n}d": case(each(call("max_pool{}d", 2, 1), call("avg_pool{}d", 2, 2, 1)), IMAGES[n]),
        f"adaptive{n}d": case(
            each(call("adaptive_max_pool{}d", 3), call("adaptive_avg_pool{}d", 3)), IMAGES[n]
        ),
        f"resample{n}d": case(
            each(*(call("interpolate", size, mode=m) for m in ("nearest", "nearest-exact", *smooth))),
            IMAGES[n],
        ),
    }


def _batch_norms(x, weight, bias):
    def statistics():
        return torch.zeros(2), torch.ones(2)

    return (
        F.batch_norm(x, *statistics(), weight, bias, training=True),
        aten._native_batch_norm_legit(x, weight, bias, *statistics(), True, 0.1, 1e-5),
        aten._batch_norm_with_update(x, weight, bias, *statistics(), 0.1, 1e-5),
        aten._native_batch_norm_legit(x, weight, bias, True, 0.1, 1e-5),
        aten._batch_norm_with_update(x, weight, bias, *statistics(), 0.1, 1e-5),
        aten._native_batch_norm_legit_no_training(x, weight, bias, *statistics(), 0.1, 1e-5)[0],
        aten._native_batch_norm_legit_functional(x, weight, bias, *statistics(), True, 0.1, 1e-5),
    )


ENCODER = torch.nn.TransformerEncoderLayer(4, 2, 3, batch_first=True).eval().requires_grad_(False)


def _encoder(x, padding):
    return ENCODER(x, src_key_padding_mask=padding), ENCODER.self_attn(x, x, x, padding)


ANTIALIASED = [
    op for kind in ("bilinear", "bicubic", "lanczos") if (op := getattr(aten, f"_upsample_{kind}2d_aa", None))
]
LAYERS = {
    **_windows(1),
    **_windows(2),
    **_windows(3),
    "fractional2d": case(
        lambda x: aten.fractional_max_pool2d(x, [2, 2], [3, 2], CHANCES[:, :4].reshape(2, 2, 2)), IMAGES[2]
    ),
    "fractional3d": case(
        lambda x: aten.fractional_max_pool3d(x, [2, 1, 2], [2, 1, 3], CHANCES[:, None, :3]), IMAGES[3]
    ),
    "unpool2d": case(lambda x: F.max_unpool2d(*F.max_pool2d(x, 2, return_indices=True), 2), (2, 2, 4, 4)),
    "unpool3d": case(lambda x: F.max_unpool3d(*F.max_pool3d(x, 2, return_indices=True), 2), (2, 1, 4, 2, 4)),
    "antialias": case(lambda x: [op(x, [3, 3], False) for op in ANTIALIASED], IMAGES[2]),
    "convolution": case(partial(F.conv1d, stride=2, padding=1), IMAGES[1], (4, 2, 3), (4,)),
    "patches": case(lambda x: F.unfold(x, 2), IMAGES[2]),
    "layer_norm": case(lambda x, w, b: F.layer_norm(x, (5,), w, b), M, (5,), (5,)),
    "group_norm": case(lambda x, w, b: F.group_norm(x, 2, w, b), (2, 4, 5), (4,), (4,)),
    "batch_norm": case(_batch_norms, IMAGES[1], (2,), (2,)),
    "grid_sample2d": case(
        lambda x, t: F.grid_sample(x, F.affine_grid(t, (2, 2, 4, 2), False), align_corners=False),
        IMAGES[2],
        (2, 2, 3),
    ),
    "grid_sample3d": case(partial(F.grid_sample, align_corners=True), IMAGES[3], (2, 2, 1, 4, 3)),
    "encoder": forward(_encoder, (2, 5, 4), MASK),
}

CASES = {**REDUCTIONS, **ORDER, **INDEXING, **LOSSES, **PRODUCTS, **ELEMENTS, **PATTERNS, **LAYERS}

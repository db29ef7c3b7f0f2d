"""A model that is built on the meta device gets what it would have got on the CPU, or an error."""

import contextlib
import copy
import io
import math
import os
import subprocess
import sys

import pytest
import torch
import transformers
from torch import nn
from torch.nn.init import orthogonal_
from torch.utils.flop_counter import FlopCounterMode

import onemesh as om
from tests.compare import assert_same
from tests.parallel.models import MODELS, mesh_of, text_batch

sweep = pytest.mark.sweep


def meta():
    return torch.device("meta")


def tensors_of(model):
    return {**dict(model.named_parameters()), **dict(model.named_buffers())}


def assert_as_on_the_cpu(ours, build):
    """Elements that no seed changes are equal, and the others pass a Kolmogorov-Smirnov test."""
    references = [tensors_of(build()) for _ in range(3)]
    assert tensors_of(ours).keys() == references[0].keys()
    fetched = {name: tensor.to_torch_async() for name, tensor in tensors_of(ours).items()}
    for name, future in fetched.items():
        found, samples = future.result(), torch.stack([tensors[name].detach() for tensors in references])
        assert (found.shape, found.dtype) == (samples.shape[1:], samples.dtype), name
        fixed = (samples == samples[0]).all(0)
        if fixed.float().mean() < 0.005:  # Coarse numbers agree by chance.
            fixed = torch.zeros_like(fixed)
        assert_same(found[fixed], samples[0][fixed], msg=lambda text, name=name: f"{name}: {text}")
        a, b = (x[..., ~fixed].flatten().double().sort().values for x in (found, samples))
        if len(a):
            below = [torch.searchsorted(x, torch.cat([a, b]), right=True) / len(x) for x in (a, b)]
            assert (below[0] - below[1]).abs().max() < 3 * math.sqrt(1 / len(a) + 1 / len(b)), name


def check(build, mesh, context=meta):
    with context():
        model = build()
    assert any(tensor.is_meta for tensor in tensors_of(model).values())
    assert_as_on_the_cpu(om.parallelize(model, mesh), build)
    return model


def holding(**tensors):
    module = nn.Module()
    for name, tensor in tensors.items():
        module.register_parameter(name, nn.Parameter(tensor))
    return module


def edited(edit, layer=lambda: nn.Linear(25, 40)):
    def build():
        with torch.no_grad():
            edit(module := layer())
        return module

    return build


class NeverReset(nn.Linear):
    def __init__(self):
        nn.Module.__init__(self)
        self.weight = nn.Parameter(torch.randn(25, 40) * 0.02)
        self.bias = nn.Parameter(torch.full((25,), 0.5))


class Tables(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mask", torch.tril(torch.ones(7, 7)).view(1, 1, 7, 7).bool())
        self.register_buffer("inv_freq", 1 / 1e4 ** (torch.arange(0, 8, 2).float() / 8), persistent=False)
        angles, table = torch.arange(5)[:, None] * self.inv_freq, torch.empty(5, 8)
        table[:, 0::2], table[:, 1::2] = angles.sin(), angles.cos()
        self.register_buffer("table", table.t())
        self.register_buffer("listed", torch.tensor([[1, 2], [3, 4]]))
        self.register_buffer("nothing", torch.empty(0, 3))
        self.scale = nn.Parameter(torch.tensor(1 / 0.07).log())
        self.mixed = nn.Parameter(torch.linspace(0, 1, 3) + torch.eye(3))


def in_chunks():
    module = holding(w=torch.empty(60, 20))
    for place, chunk in enumerate(module.w.data.chunk(3)):
        nn.init.normal_(chunk, mean=place)
    return module


def copied_then_changed():
    first = nn.Linear(25, 40)
    second = copy.deepcopy(first)
    first.weight.data.mul_(10)
    return nn.Sequential(first, second)


HABITS = {
    "apply": edited(lambda m: m.apply(lambda m: nn.init.normal_(m.weight, std=0.02))),
    "zeros": edited(lambda m: nn.init.zeros_(m.weight)),
    "data": edited(lambda m: m.weight.data.normal_(1, 0.02)),
    "scaled": edited(lambda m: setattr(m.weight, "data", m.weight.data.mul_(0.1) + 1)),
    "replaced": edited(lambda m: setattr(m, "weight", nn.Parameter(torch.zeros(40, 25)))),
    "forget_bias": edited(lambda m: m.bias_ih_l0.__setitem__(slice(9, 18), 1), lambda: nn.LSTM(7, 9)),
    "padding": lambda: nn.Embedding(31, 16, padding_idx=3),
    "truncated": edited(lambda m: nn.init.trunc_normal_(m.weight, std=2, a=0, b=3)),
    "dirac": edited(lambda m: nn.init.dirac_(m.weight), lambda: nn.Conv1d(2, 3, 3)),
    "eye": edited(lambda m: nn.init.eye_(m.weight)),
    "from_the_cpu": edited(lambda m: m.bias.copy_(torch.arange(40, device="cpu"))),
    "like": edited(lambda m: m.weight.copy_(torch.rand_like(torch.empty(40, 25)))),
    "foreach": edited(lambda m: torch._foreach_add_([m.weight, m.bias], 3)),
    "never_reset": NeverReset,
    "tables": Tables,
    "chunks": in_chunks,
    "copied": copied_then_changed,
    "transposed": lambda: holding(w=torch.rand(300, 300).triu().t().contiguous()),
}


@pytest.mark.parametrize("kinds", ["fsdp=3", pytest.param("dp=2,tp=2", marks=sweep)])
@pytest.mark.parametrize("habit", HABITS)
def test_what_a_constructor_does_is_kept(habit, kinds, make_mesh):
    with om.strict():
        check(HABITS[habit], mesh_of(make_mesh, kinds))


@pytest.mark.filterwarnings("ignore::onemesh.FallbackWarning")
def test_an_initialiser_that_skips_meta_tensors_is_kept_under_any_name(make_mesh):
    with meta():
        model = edited(lambda m: orthogonal_(tensor=m.weight, gain=2))()
    weight = om.parallelize(model, make_mesh((2,), ["fsdp"])).weight.to_torch()
    assert_same(weight.T @ weight, 4 * torch.eye(25), atol=1e-4, rtol=0)


def test_an_initialiser_that_is_never_called_fills_only_what_was_left_empty(make_mesh):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.empty, self.ones = nn.Parameter(torch.empty(5)), nn.Parameter(torch.ones(5))

        def init_weights(self):
            for parameter in self.parameters():
                nn.init.constant_(parameter, 3)

    with torch.device("meta"):
        model = Model()
    om.parallelize(model, make_mesh((2,), ["fsdp"]))
    assert (model.empty.tolist(), model.ones.tolist()) == ([3] * 5, [1] * 5)


def test_copied_layers_start_equal_on_every_stage(make_mesh):
    def build():
        return nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 2)

    first, second = check(build, make_mesh((2,), ["pp"])).layers
    assert first.linear1.weight.device_mesh is not second.linear1.weight.device_mesh
    assert torch.equal(first.linear1.weight.to_torch(), second.linear1.weight.to_torch())


def test_what_is_done_outside_a_device_context_is_kept(make_mesh):
    def build(device="cpu"):
        model = nn.Sequential(nn.Conv2d(8, 20, 3, device=device), nn.BatchNorm2d(20, device=device))
        model[0].weight.data *= 0.1
        with torch.inference_mode():
            model[1].bias.data[2] = 5
        return model.to(torch.float64, memory_format=torch.channels_last)

    ours = om.parallelize(build("meta"), make_mesh((3,), ["fsdp"]))
    assert_as_on_the_cpu(ours, build)
    assert ours[0].weight.is_contiguous(memory_format=torch.channels_last)


@pytest.mark.parametrize("buffers", [False, True])
def test_init_empty_weights(buffers, make_mesh):
    accelerate = pytest.importorskip("accelerate")

    def build():
        return nn.Sequential(NeverReset(), HABITS["data"](), nn.BatchNorm1d(3))

    with accelerate.init_empty_weights(include_buffers=buffers):
        model = build()
    assert_as_on_the_cpu(om.parallelize(model, make_mesh((2,), ["fsdp"])), build)


LAYERS = {
    "Linear": (30, 30), "Bilinear": (8, 9, 10), "Conv1d": (8, 9, 3), "Conv2d": (8, 9, 3), "Conv3d": (4, 5, 3),
    "ConvTranspose1d": (8, 9, 3), "ConvTranspose2d": (8, 9, 3), "ConvTranspose3d": (4, 5, 3),
    "Embedding": (30, 30), "EmbeddingBag": (30, 30), "LayerNorm": (7,), "RMSNorm": (7,), "GroupNorm": (2, 8),
    "BatchNorm1d": (7,), "SyncBatchNorm": (7,), "InstanceNorm2d": (7, 1e-5, 0.1, True, True), "PReLU": (7,),
    "RNN": (9, 9, 2), "GRU": (9, 9, 2), "LSTM": (9, 9, 2), "RNNCell": (9, 9), "GRUCell": (9, 9), "LSTMCell": (9, 9),
    "MultiheadAttention": (16, 2, 0.0, True, True), "TransformerDecoderLayer": (16, 2, 32),
    "Transformer": (16, 2, 2, 2, 32), "AdaptiveLogSoftmaxWithLoss": (32, 40, [10, 20]),
}  # fmt: skip


@sweep
@pytest.mark.filterwarnings("ignore:enable_nested_tensor")
@pytest.mark.parametrize("name", LAYERS)
def test_the_layers_of_torch(name, make_mesh):
    mesh, layer = make_mesh((3,), ["fsdp"]), getattr(nn, name)
    check(lambda: layer(*LAYERS[name]), mesh)
    assert_as_on_the_cpu(
        om.parallelize(layer(*LAYERS[name], device="meta"), mesh), lambda: layer(*LAYERS[name])
    )


SMALL = {
    "vocab_size": 64, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4,
    "num_key_value_heads": 4, "head_dim": 8, "max_position_embeddings": 32, "pad_token_id": 1, "bos_token_id": 2,
    "eos_token_id": 3, "d_ff": 32, "d_kv": 8, "ffn_dim": 32, "word_embed_proj_dim": 32, "decoder_layers": 1,
    "decoder_attention_heads": 4, "encoder_ffn_dim": 32, "decoder_ffn_dim": 32, "num_decoder_layers": 1,
    "moe_intermediate_size": 16, "num_experts": 8, "image_size": 32, "rotary_dim": 4, "embed_dim": 24,
    "hidden_sizes": [8, 8, 16, 16], "depths": [1, 1, 1, 1], "conv_dim": [8] * 7,
}  # fmt: skip
ARCHITECTURES = """
    llama gpt2 bert t5 vit mistral mixtral qwen2 qwen3 qwen3_moe gemma gemma2 phi phi3 gpt_neox gptj opt bloom falcon
    olmo2 roberta distilbert deberta-v2 electra modernbert bart marian whisper wav2vec2 mamba swin convnext resnet
    dinov2 clip_text_model siglip_vision_model
"""


def small(kind):
    config = transformers.AutoConfig.for_model(kind)
    sizes = {}
    for name, size in SMALL.items():
        if (key := config.attribute_map.get(name, name)) in vars(config) and (kind, key) != (
            "swin",
            "num_heads",
        ):
            sizes[key] = size
    return lambda: transformers.AutoModel.from_config(transformers.AutoConfig.for_model(kind, **sizes))


@sweep
@pytest.mark.parametrize("kind", ARCHITECTURES.split())
def test_the_architectures_of_transformers(kind, make_mesh):
    check(small(kind), make_mesh((3,), ["fsdp"]))


def test_a_model_of_transformers_inside_another_is_initialised_before_the_outer_constructor_goes_on(
    make_mesh,
):
    def build():
        model = nn.Sequential(MODELS["gpt2"][0](), nn.Linear(30, 30))
        model[0].transformer.wpe.weight.data += 1
        return model

    ours = check(build, make_mesh((2,), ["tp"]))
    ours[0].initialize_weights()  # It is not marked as done.
    assert abs(ours[0].transformer.wpe.weight.mean().item()) < 0.01


def test_a_model_on_the_meta_device_is_initialised_in_pieces(make_mesh):
    states = []
    for kinds in ("tp=3", "pp=2,fsdp=2"):
        with torch.device("meta"):
            model = MODELS["llama"][0]()
        torch.manual_seed(0)
        om.parallelize(model, mesh_of(make_mesh, kinds))
        states.append({name: value.to_torch() for name, value in model.state_dict().items()})
    assert_same(*states, rtol=0, atol=0)
    assert states[0]["lm_head.weight"].std().item() == pytest.approx(0.02, rel=0.1)
    reference, batch = MODELS["llama"][0](), text_batch()
    reference.load_state_dict(states[0])
    assert_same(model(**batch).loss, reference(**batch).loss)


def test_lora_on_a_meta_base(make_mesh):
    peft = pytest.importorskip("peft")

    def build(context=contextlib.nullcontext):
        with context():
            base = MODELS["llama"][0]()
        return peft.get_peft_model(base, peft.LoraConfig(target_modules=["q_proj", "embed_tokens"]))

    ours = om.parallelize(build(meta), make_mesh((2,), ["fsdp"]))
    assert_as_on_the_cpu(ours, build)


def with_unset(mesh):
    with meta():
        model = nn.Sequential(nn.Linear(4, 5), nn.Linear(5, 2))
        model[0].weight = nn.Parameter(torch.empty(5, 4))
    return om.parallelize(model, mesh)


def names(name):
    return pytest.raises(RuntimeError, match=rf"^{name} came from the meta device.*om\.load")


@pytest.mark.parametrize("kinds", ["fsdp=2", "dp=2,tp=2"])
def test_any_use_of_an_unset_tensor_names_it(kinds, make_mesh, tmp_path):
    model = with_unset(mesh_of(make_mesh, kinds))
    weight, x = model[0].weight, torch.ones(2, 4)
    weight.grad = torch.ones_like(weight)
    for use in [
        lambda: model(x),
        lambda: om.compile(model)(x),
        lambda: copy.deepcopy(model).double()(x.double()),
        weight.std,
        weight[0].tolist,
        torch.optim.SGD(model.parameters(), foreach=True).step,
        lambda: torch.save(model.state_dict(), io.BytesIO()),
        lambda: om.save({"model": model}, tmp_path / "saved"),
        lambda: om.export(model, tmp_path / "exported"),
        lambda: weight.data.mul_(0),
        lambda: weight.data[:3].zero_(),
        lambda: weight.data.copy_(weight.data),
        lambda: model[1].weight.data.copy_(weight.T[:2]),
    ]:
        with names("0.weight"):
            use()
    with pytest.raises(RuntimeError, match="size"):
        weight.data.copy_(torch.ones(3, 3))
    with names("0.weight"):
        weight.sum()
    assert model[1](torch.ones(5)).isfinite().all()


def test_an_unset_tensor_that_is_overwritten_can_be_used(make_mesh, tmp_path):
    mesh, reference, x = (
        make_mesh((2,), ["fsdp"]),
        nn.Sequential(nn.Linear(4, 5), nn.Linear(5, 2)),
        torch.ones(2, 4),
    )
    om.export(reference, tmp_path / "model.safetensors")
    for fill in [
        lambda model: om.load(model, tmp_path / "model.safetensors"),
        lambda model: model.load_state_dict(reference.state_dict()),
        lambda model: model[0].weight.detach().view(-1).copy_(torch.arange(20)),
        lambda model: model[0].weight.data.t().normal_(),
        lambda model: setattr(model[0].weight, "data", torch.ones(5, 4)),
        lambda model: nn.init.eye_(model[0].weight),
        lambda model: nn.init.trunc_normal_(model[0].weight),
        lambda model: model[0].reset_parameters(),
    ]:
        model = with_unset(mesh)
        with names("0.weight"):
            model(x)
        fill(model)
        plain = copy.deepcopy(reference)
        plain.load_state_dict(model.state_dict())
        assert plain[0].weight.abs().max() > 0.1
        assert_same(model(x), plain(x))


class Skipping(nn.Module):
    def __init__(self):
        super().__init__()
        self.w = nn.Parameter(torch.ones(6, 4))
        if not self.w.is_meta:
            nn.init.normal_(self.w)


UNKNOWN = {
    "skipped_on_meta": Skipping,
    "written_twice_at_once": edited(
        lambda m: torch._foreach_add_(list(m.w), 1), lambda: holding(w=torch.ones(6, 4))
    ),
    "left_empty": lambda: holding(w=torch.empty(6, 4)),
    "scaled": lambda: holding(w=torch.empty(6, 4) * 0),
    "half_filled": edited(lambda m: m.w[:3].zero_(), lambda: holding(w=torch.empty(6, 4))),
    "from_a_gap": lambda: holding(w=(UNKNOWN["half_filled"]().w > 0).float()),
    "partly_from_nothing": edited(
        lambda m: m.w[0].copy_(torch.empty(4)), lambda: holding(w=torch.ones(6, 4))
    ),
    "large_and_moved": lambda: holding(w=torch.zeros(2048, 2048, device="cpu").to("meta")),
}


@pytest.mark.parametrize("case", UNKNOWN)
def test_values_that_are_not_known_are_not_made_up(case, make_mesh):
    with meta():
        model = UNKNOWN[case]()
    om.parallelize(model, make_mesh((2,), ["fsdp"]))
    with names("w"):
        model.w.sum()


def test_a_meta_model_behaves_as_it_did():
    with meta():
        model, x = nn.Sequential(nn.Linear(4, 5), nn.LazyBatchNorm1d()), torch.ones(3, 4)
    model(x).sum().backward()
    assert type(model[0].weight) is nn.Parameter and model[0].weight.grad.shape == (5, 4)
    model[0].bias.data = torch.empty(5, device="meta")
    with FlopCounterMode(display=False) as counter:
        model(x)
    assert counter.get_total_flops() == 120
    with torch.inference_mode(), meta():
        assert nn.Linear(4, 2)(x).is_inference()
    assert torch.func.vmap(torch.func.grad(lambda row: model[0](row).sum()))(x).shape == (3, 4)
    with torch._subclasses.FakeTensorMode(), meta():
        assert nn.Linear(2, 3)(torch.ones(2)).shape == (3,)
    assert model.to_empty(device="cpu")[0].weight.is_cpu


@sweep
@pytest.mark.parametrize("device", ["meta", "cpu"])
def test_dynamo_traces_a_device_context(device):
    with torch.device(device):
        model = nn.Linear(4, 5)
        step = torch.compile(lambda: model(torch.ones(3, 4)), backend="aot_eager", fullgraph=True)
        assert step().shape == (3, 5)


@pytest.mark.parametrize("placement", [om.Shard(0), om.Shard(1)])
def test_a_write_to_a_slice_gathers_nothing(placement, make_mesh):
    def build():
        layer = nn.Embedding(101, 50, padding_idx=70)
        layer.weight.data[:, 20:30] *= 2
        return layer.half()

    with meta():
        model = build()
    with om.profile() as profile:
        om.parallelize(model, make_mesh((3,), ["tp"]), {"weight": [placement]})
    assert not profile.collectives
    assert_as_on_the_cpu(model, build)


BEFORE_THE_IMPORT = """
import sys, torch, _onemesh_backend
_onemesh_backend.register()
assert "onemesh" not in sys.modules
with torch.device("meta"):
    early = torch.nn.Linear(4, 4)
    torch.nn.init.zeros_(early.weight)
    import onemesh as om
    model = torch.nn.Sequential(early, torch.nn.LayerNorm(4))
om.parallelize(model, om.init_device_mesh("cpu", (1,), ["dp"]))
assert model[1].weight.sum().item() == 4 and 0 < early.bias.abs().max() <= 0.5
early.weight.sum()
"""


@sweep
def test_before_the_import_only_a_layers_own_initialisation_is_known():
    environment = {**os.environ, "TORCH_DEVICE_BACKEND_AUTOLOAD": "0"}
    done = subprocess.run(
        [sys.executable, "-c", BEFORE_THE_IMPORT], env=environment, capture_output=True, text=True
    )
    assert "0.weight came from the meta device" in done.stderr and "import onemesh before" in done.stderr

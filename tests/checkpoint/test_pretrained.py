"""`om.load` gives a model the weights that `from_pretrained` gives it."""

import copy
import warnings

import pytest
import torch
import transformers as hf
from safetensors.torch import load_file, save_file
from torch import nn

import onemesh as om
from tests.compare import assert_same
from tests.parallel.models import bert, gpt2, llama, mesh_of, neox, t5, tokens, vit

SIZES = {
    "vocab_size": 53,
    "pad_token_id": 0,
    "hidden_size": 32,
    "intermediate_size": 40,
    "moe_intermediate_size": 10,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
}


def tiny(family, auto=hf.AutoModelForCausalLM, **sizes):
    return lambda: auto.from_config(hf.AutoConfig.for_model(family, **SIZES | sizes))


def randomised(model):
    """Initialisers leave many tensors equal, which would hide a mix-up."""
    for parameter in model.parameters():
        nn.init.normal_(parameter, std=0.3)
    return model


def assert_same_weights(ours, expected, but=()):
    ours, expected = ours.state_dict(), expected.state_dict()
    for key in expected.keys() - but:
        assert_same(ours[key], expected[key], rtol=0, atol=0, msg=key)


def quietly_load(model, path):
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        om.load(model, path)


def edit(path, change):
    save_file(change(load_file(path)), path, {"format": "pt"})


def swept(family, *arguments, **sizes):
    return pytest.param(tiny(family, *arguments, **sizes), id=family, marks=pytest.mark.sweep)


FAMILIES = [
    pytest.param(tiny("mixtral", num_local_experts=11, num_hidden_layers=1), id="mixtral"),
    vit,
    *(pytest.param(build, marks=pytest.mark.sweep) for build in (neox, gpt2, llama, t5, bert)),
    *(swept(family, num_experts=4, num_experts_per_tok=2) for family in ("qwen3_moe", "qwen2_moe", "olmoe")),
    *(swept(family, num_local_experts=4) for family in ("phimoe", "granitemoe", "gpt_oss", "minimax")),
    swept("deepseek_v3", n_routed_experts=8, first_k_dense_replace=1),
    swept("jamba", num_experts=4),
    *map(swept, ("gemma2", "phi3", "opt", "falcon", "mamba", "bloom", "qwen3")),
    *(swept(family, hf.AutoModel) for family in ("nomic_bert", "dinov2", "deit", "beit", "roberta", "esm")),
]


@pytest.mark.parametrize("build", FAMILIES)
def test_a_saved_model_is_read_as_from_pretrained_reads_it(build, make_mesh, tmp_path):
    saved = randomised(build())
    saved.save_pretrained(tmp_path, max_shard_size="30KB")
    with torch.device("meta"):
        ours = build()
    quietly_load(om.parallelize(ours, make_mesh((3,), ["fsdp"])), tmp_path)
    assert_same_weights(ours, type(saved).from_pretrained(tmp_path))


@pytest.mark.parametrize("kinds", ["pp=2,tp=2", pytest.param("dp=2,tp=2", marks=pytest.mark.sweep)])
def test_a_model_inside_another_module_and_its_export(kinds, make_mesh, tmp_path):
    randomised(saved := neox()).save_pretrained(tmp_path)
    outer = nn.ModuleDict({"net": om.parallelize(neox(), mesh_of(make_mesh, kinds))})
    quietly_load(outer, tmp_path)
    assert_same_weights(outer["net"], saved)
    outer["lm_head"] = nn.Linear(2, 2)
    om.export(outer, tmp_path / "outer")
    quietly_load(again := nn.ModuleDict({"net": neox(), "lm_head": nn.Linear(2, 2)}), tmp_path / "outer")
    assert_same_weights(again, outer)


def test_old_names_a_new_head_and_no_head(make_mesh, tmp_path):
    randomised(saved := bert()).save_pretrained(tmp_path)
    old = {"Norm.weight": "Norm.gamma", "Norm.bias": "Norm.beta"}
    edit(
        tmp_path / "model.safetensors",
        lambda file: {next((k.replace(*p) for p in old.items() if p[0] in k), k): t for k, t in file.items()},
    )
    plain = hf.BertForSequenceClassification(saved.config)
    ours = om.parallelize(copy.deepcopy(plain), make_mesh((3,), ["tp"]))
    with pytest.warns(UserWarning) as caught:
        om.load(ours, tmp_path)
    told = " ".join(str(warning.message) for warning in caught)
    assert all(
        name in told for name in ("classifier.weight", "bert.pooler.dense.bias", "cls.predictions.bias")
    )
    plain.bert.load_state_dict(saved.bert.state_dict(), strict=False)
    assert_same_weights(ours, plain)
    with pytest.warns(UserWarning, match="nothing took cls"):
        om.load(headless := hf.BertModel(saved.config, add_pooling_layer=False), tmp_path)
    assert_same_weights(headless, saved.bert)


def test_what_does_not_fit_is_refused(tmp_path):
    (saved := vit()).save_pretrained(tmp_path)
    config = copy.deepcopy(saved.config)
    config.num_labels = 2
    with pytest.raises(ValueError, match=r"classifier.weight is \(2, 24\).*base_model"):
        om.load(ours := type(saved)(config), tmp_path)
    with pytest.warns(UserWarning, match="nothing took classifier"):
        om.load(ours.base_model, tmp_path)
    assert_same_weights(ours.vit, saved.vit)
    config.num_labels, config.num_hidden_layers = 5, 3
    with pytest.raises(ValueError, match=r"has no vit\.\S*2\."):
        om.load(type(saved)(config), tmp_path)


def test_tied_weights_that_are_both_in_the_file(make_mesh, tmp_path):
    (saved := llama()).save_pretrained(tmp_path)
    ours, table = om.parallelize(llama(), make_mesh((2,), ["tp"])), saved.lm_head.weight.detach()
    edit(tmp_path / "model.safetensors", lambda file: file | {"lm_head.weight": table})
    quietly_load(ours, tmp_path)
    edit(tmp_path / "model.safetensors", lambda file: file | {"lm_head.weight": table + 1})
    with pytest.raises(ValueError, match="tied, but differ"):
        om.load(ours, tmp_path)
    assert_same_weights(ours, saved)


def test_experts_in_fp8_are_scaled_before_they_are_stacked(make_mesh, tmp_path):
    build = tiny("mixtral", num_local_experts=2, num_hidden_layers=1)
    build().save_pretrained(tmp_path)
    file = load_file(path := tmp_path / "model.safetensors")
    small = {key: (t * 64).to(torch.float8_e4m3fn) for key, t in file.items() if ".experts." in key}
    scales = {key: torch.rand(t.shape[0] // 8, t.shape[1] // 8) for key, t in small.items()}
    save_file(file | {key: t.float() * scales[key].kron(torch.ones(8, 8)) for key, t in small.items()}, path)
    expected = copy.deepcopy(hf.AutoModelForCausalLM.from_pretrained(tmp_path))
    save_file(file | small | {f"{key}_scale_inv": scale for key, scale in scales.items()}, path)
    quietly_load(ours := om.parallelize(build(), make_mesh((3,), ["fsdp"])), tmp_path)
    assert_same_weights(ours, expected)


def with_adapter(model, kind="LoraConfig", **options):
    import peft

    return peft.get_peft_model(model, getattr(peft, kind)(task_type="CAUSAL_LM", **options))


LORA = {"r": 2, "target_modules": ["query_key_value", "embed_in"], "modules_to_save": ["final_layer_norm"]}
ADAPTERS = {
    "ia3": {"kind": "IA3Config"},
    "prompt": {"kind": "PromptTuningConfig", "num_virtual_tokens": 2},
    "prefix": {"kind": "PrefixTuningConfig", "num_virtual_tokens": 2},
    "loha": {"kind": "LoHaConfig", "target_modules": ["dense"]},
}


@pytest.mark.parametrize(
    "options",
    [LORA, *(pytest.param(each, id=name, marks=pytest.mark.sweep) for name, each in ADAPTERS.items())],
)
def test_a_base_under_an_adapter_and_then_the_adapter(options, make_mesh, tmp_path):
    randomised(base := neox()).save_pretrained(tmp_path / "base")
    torch.manual_seed(1)
    expected = with_adapter(base, **options).eval()
    ours = om.parallelize(with_adapter(neox(), **options).eval(), make_mesh((2,), ["fsdp"]))
    quietly_load(ours, tmp_path / "base")
    ids = tokens()
    if not expected.active_peft_config.is_prompt_learning:
        assert_same(ours(input_ids=ids).logits, expected(input_ids=ids).logits, rtol=1e-4, atol=1e-4)
    for parameter in filter(lambda p: p.requires_grad, expected.parameters()):
        nn.init.normal_(parameter, std=0.3)
    expected.save_pretrained(tmp_path / "adapter")
    quietly_load(ours, tmp_path / "adapter")
    assert_same_weights(ours, expected)


def test_an_adapter_that_does_not_fit_is_refused(tmp_path):
    neox().save_pretrained(tmp_path / "base")
    with_adapter(neox(), r=2, target_modules=["dense"]).save_pretrained(tmp_path / "adapter")
    for options, path, message in [
        ({"target_modules": ["dense"], "lora_alpha": 1}, "adapter", "lora_alpha=1"),
        ({"target_modules": ["dense", "dense_h_to_4h"]}, "adapter", r"has no \S*dense_h_to_4h.lora_A"),
        ({"target_modules": ["dense"], "init_lora_weights": "pissa"}, "base", "by pissa"),
    ]:
        with pytest.raises(ValueError, match=message):
            om.load(with_adapter(neox(), r=2, **options), tmp_path / path)


@pytest.mark.sweep
def test_a_model_of_diffusers_with_old_names(make_mesh, tmp_path):
    import diffusers

    def build():
        return diffusers.AutoencoderKL(block_out_channels=(8,), norm_num_groups=4)

    randomised(build()).save_pretrained(tmp_path, variant="fp16")
    path = tmp_path / "diffusion_pytorch_model.fp16.safetensors"
    edit(path, lambda file: {key.replace(".to_q.", ".query."): t.half() for key, t in file.items()})
    quietly_load(ours := om.parallelize(build(), make_mesh((3,), ["fsdp"])), tmp_path)
    assert_same_weights(ours, diffusers.AutoencoderKL.from_pretrained(tmp_path, variant="fp16").float())


@pytest.mark.hub
@pytest.mark.parametrize(
    ("name", "auto"),
    [
        ("google/vit-base-patch16-224", hf.AutoModelForImageClassification),
        ("distilbert/distilgpt2", hf.AutoModelForCausalLM),
        ("google-bert/bert-base-uncased", hf.AutoModelForPreTraining),
        ("HuggingFaceTB/SmolLM2-135M-Instruct", hf.AutoModelForCausalLM),
    ],
)
def test_a_model_on_the_hub(name, auto):
    with torch.device("meta"):
        ours = auto.from_config(hf.AutoConfig.from_pretrained(name), dtype=torch.float32)
    quietly_load(om.parallelize(ours, om.init_device_mesh("cpu", (2,), ["tp"])), name)
    assert_same_weights(ours, auto.from_pretrained(name, dtype=torch.float32))

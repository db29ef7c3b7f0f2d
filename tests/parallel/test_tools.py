"""Training libraries, unchanged. One script runs with a plain model and with a parallelized one, and must agree."""

import copy

import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from safetensors.torch import load_file
from torch.utils.data import DataLoader

import onemesh as om
from tests.compare import assert_same
from tests.parallel import models

ROWS = 4  # in a batch, which three workers share unevenly
KINDS = ["dp=2", "fsdp=2", "tp=2", "pp=2", "fsdp=3", "dp=2,tp=2"]


def on_meshes(usual):
    return pytest.mark.parametrize(
        "kinds", [pytest.param(kinds, marks=() if kinds == usual else pytest.mark.sweep) for kinds in KINDS]
    )


class Run:
    """What a script is given. With no mesh, it is the plain run."""

    def __init__(self, folder, mesh=None):
        self.folder, self.mesh, self.pieces = folder, mesh, []
        self.on_cpu = mesh is None or mesh.device_type == "cpu"

    def spread(self, model, watched=None):
        """A copy of the model. `watched` names a layer whose input must be split."""
        model = copy.deepcopy(model)
        if self.mesh is None:
            return model
        if watched:
            model.get_submodule(watched).register_forward_hook(self._note_pieces)
        return om.parallelize(model, self.mesh)

    def _note_pieces(self, module, inputs, output):
        self.pieces.append((len(output), max(shape[0] for shape in output.local_shapes)))

    def sharers(self):
        sizes = dict(zip(self.mesh.mesh_dim_names, self.mesh.shape))
        return sizes.get("dp", 1) * sizes.get("fsdp", 1)

    def assert_on_workers(self, model, optimizer=None):
        if self.mesh is None:
            return
        assert all(isinstance(p, om.Tensor) for p in model.parameters())
        if optimizer is not None:
            moments = [
                state[name] for state in optimizer.state.values() for name in ("exp_avg", "exp_avg_sq")
            ]
            assert len(moments) == 2 * sum(p.requires_grad for p in model.parameters())
            assert all(isinstance(moment, om.Tensor) for moment in moments)
            assert self.sharers() == 1 or all(max(m.local_shapes) != tuple(m.shape) for m in moments)


@pytest.fixture
def compare(kinds, make_mesh, tmp_path, monkeypatch):
    """Runs `script(run)` both ways, and compares what it returns."""
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
    from accelerate.state import AcceleratorState

    def result(script, run):
        torch.manual_seed(1)
        try:
            return script(run)
        finally:
            AcceleratorState._reset_state(reset_partial_state=True)

    def compare(script):
        run = Run(tmp_path / "ours", models.mesh_of(make_mesh, kinds))
        expected = result(script, Run(tmp_path / "plain"))
        with om.strict():
            assert_same(result(script, run), expected, rtol=1e-4, atol=2e-5)
        assert run.pieces and all(most <= -(-rows // run.sharers()) for rows, most in run.pieces)

    return compare


def values(model):
    return [p.detach().cpu().clone() for p in model.parameters()]


def saved(path):
    return [tensor for _, tensor in sorted(load_file(path).items())]


def logged(trainer, *names):
    return torch.tensor(
        [entry[name] for entry in trainer.state.log_history for name in names if name in entry]
    )


def settings(run):
    """A large epsilon keeps Adam from magnifying the rounding errors of tiny gradients."""
    sizes = {"per_device_train_batch_size": ROWS, "per_device_eval_batch_size": ROWS, "max_steps": 2}
    quiet = {"report_to": "none", "disable_tqdm": True, "use_cpu": run.on_cpu}
    rates = {"learning_rate": 0.01, "adam_epsilon": 1e-4, "weight_decay": 0.1}
    return {"output_dir": str(run.folder), "save_steps": 1, "logging_steps": 1, **sizes, **quiet, **rates}


def adamw(model):
    return torch.optim.AdamW(model.parameters(), 0.01, eps=1e-4)


LAYER = "model.layers.1.input_layernorm"


@on_meshes("fsdp=2")
def test_trainer(compare):
    start = models.llama()
    rows = [{"input_ids": ids, "labels": ids.masked_fill(ids % 5 == 0, -100)} for ids in models.tokens(15)]

    def script(run):
        def trained(checkpoint=None):
            arguments = hf.TrainingArguments(
                **settings(run), gradient_accumulation_steps=2, gradient_checkpointing=True
            )
            trainer = hf.Trainer(run.spread(start, LAYER), arguments, train_dataset=rows)
            trainer.train(checkpoint)
            run.assert_on_workers(trainer.model, trainer.optimizer)
            return trainer

        first, resumed = trained(), trained(str(run.folder / "checkpoint-1"))
        assert_same(values(resumed.model), values(first.model))
        loss, predictions = first.evaluate(rows[:5])["eval_loss"], first.predict(rows[:5]).predictions
        first.save_model()
        run.assert_on_workers(first.model, first.optimizer)
        weights = saved(run.folder / "model.safetensors")
        return logged(first, "loss", "grad_norm"), torch.tensor(loss), torch.tensor(predictions), *weights

    compare(script)


def word_tokenizer():
    from tokenizers import Tokenizer, pre_tokenizers
    from tokenizers.models import WordLevel

    words = Tokenizer(WordLevel({f"w{i}": i for i in range(models.VOCABULARY)}, "w0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    return hf.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="w0", bos_token="w0", eos_token="w1")


def lora(**options):
    from peft import LoraConfig

    return LoraConfig(task_type="CAUSAL_LM", r=4, target_modules=["q_proj", "v_proj", "down_proj"], **options)


@on_meshes("dp=2")
def test_sft_trainer_adds_lora_to_a_parallelized_model(compare):
    from datasets import Dataset
    from trl import SFTConfig, SFTTrainer

    start = models.llama()
    texts = Dataset.from_dict(
        {"input_ids": [ids[: 3 + i % 5] for i, ids in enumerate(models.tokens(7).tolist())]}
    )

    def script(run):
        def trained(checkpoint=None):
            trainer = SFTTrainer(
                run.spread(start, LAYER),
                SFTConfig(**settings(run), bf16=False),
                train_dataset=texts,
                eval_dataset=texts,
                processing_class=word_tokenizer(),
                peft_config=lora(),
            )
            trainer.train(checkpoint)
            run.assert_on_workers(trainer.model, trainer.optimizer)
            return trainer

        first, resumed = trained(), trained(str(run.folder / "checkpoint-1"))
        assert_same(values(resumed.model), values(first.model))
        first.evaluate()
        first.save_model()
        history = logged(first, "loss", "grad_norm", "entropy", "mean_token_accuracy", "eval_loss")
        return history, *saved(run.folder / "adapter_model.safetensors")

    compare(script)


@on_meshes("dp=2,tp=2")
def test_accelerate(compare):
    from accelerate import Accelerator

    start, data = models.llama(), models.tokens(7)

    def script(run):
        def prepared():
            accelerator = Accelerator(gradient_accumulation_steps=2, cpu=run.on_cpu)
            model = run.spread(start, LAYER)
            return accelerator, *accelerator.prepare(model, adamw(model), DataLoader(data, ROWS))

        def epoch(accelerator, model, optimizer, loader):
            for ids in loader:
                with accelerator.accumulate(model):
                    accelerator.backward(loss := model(ids, labels=ids).loss)
                    if accelerator.sync_gradients:
                        norm = accelerator.clip_grad_norm_(model.parameters(), 0.5)
                    optimizer.step()
                    optimizer.zero_grad()
            return accelerator.gather(loss.detach()), norm, *values(model)

        first = accelerator, *_ = prepared()
        results = epoch(*first)
        accelerator.save_state(run.folder)
        resumed = accelerator, model, optimizer, _ = prepared()
        accelerator.load_state(run.folder)
        run.assert_on_workers(model, optimizer)
        return *results, *epoch(*resumed)

    compare(script)


@pytest.mark.filterwarnings("ignore:.*(does not have many workers|is deprecated|available but not used)")
@on_meshes("fsdp=3")
def test_lightning(compare):
    import lightning

    class Task(lightning.LightningModule):
        """It has no `forward`, and its batch is a dict."""

        def __init__(self):
            super().__init__()
            self.embedding = torch.nn.Embedding(models.VOCABULARY, 12)
            self.layers = torch.nn.Sequential(
                torch.nn.Linear(12, 24), torch.nn.GELU(), torch.nn.Linear(24, models.VOCABULARY)
            )

        def training_step(self, batch):
            logits = self.layers(self.embedding(batch["ids"][:, :-1]))
            loss = F.cross_entropy(logits.flatten(0, 1), batch["ids"][:, 1:].flatten())
            self.log("loss", loss, on_epoch=True, batch_size=len(logits))
            return loss

        validation_step = training_step

        def configure_optimizers(self):
            return adamw(self)

    start, loader = Task(), DataLoader([{"ids": ids} for ids in models.tokens(6)], ROWS)

    def script(run):
        def fitted(epochs, checkpoint=None):
            task = run.spread(start, "layers.1")
            trainer = lightning.Trainer(
                accelerator="cpu" if run.on_cpu else "auto",
                max_epochs=epochs,
                gradient_clip_val=0.5,
                default_root_dir=run.folder / str(epochs),
                logger=False,
                enable_progress_bar=False,
            )
            trainer.fit(task, loader, loader, ckpt_path=checkpoint)
            run.assert_on_workers(task, trainer.optimizers[0])
            return task, trainer

        checkpoint = fitted(1)[1].checkpoint_callback.best_model_path
        task, trainer = fitted(2, checkpoint)
        [metrics] = trainer.validate(task, loader, verbose=False)
        run.assert_on_workers(task, trainer.optimizers[0])
        weights = torch.load(checkpoint, weights_only=True)["state_dict"].values()
        assert all(type(weight) is torch.Tensor for weight in weights)
        return torch.tensor(metrics["loss"]), *values(task), *weights

    compare(script)


@on_meshes("dp=2")
def test_a_diffusers_pipeline(compare):
    import diffusers

    sizes = {"block_out_channels": (8, 16), "norm_num_groups": 4, "layers_per_block": 1}
    unet = diffusers.UNet2DConditionModel(
        sample_size=4,
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        cross_attention_dim=12,
        attention_head_dim=2,
        **sizes,
    )
    vae = diffusers.AutoencoderKL(
        down_block_types=("DownEncoderBlock2D",) * 2, up_block_types=("UpDecoderBlock2D",) * 2, **sizes
    )
    prompts = dict(zip(["prompt_embeds", "negative_prompt_embeds"], torch.randn(2, 2, 5, 12)))

    def script(run):
        pipeline = diffusers.StableDiffusionPipeline(
            unet=run.spread(unet, "mid_block.resnets.0.conv1"),
            vae=run.spread(vae, "decoder.conv_out"),
            scheduler=diffusers.DDIMScheduler(steps_offset=1, clip_sample=False),
            requires_safety_checker=False,
            **dict.fromkeys(["text_encoder", "tokenizer", "safety_checker", "feature_extractor"]),
        )
        generator = torch.Generator().manual_seed(2)
        images = pipeline(**prompts, num_inference_steps=2, generator=generator, output_type="np").images
        run.assert_on_workers(pipeline.unet)
        run.assert_on_workers(pipeline.vae)
        return torch.tensor(images)

    compare(script)


@pytest.mark.parametrize("again", [False, pytest.param(True, marks=pytest.mark.sweep)], ids=["once", "twice"])
@on_meshes("tp=2")
def test_peft_after_parallelize(compare, again):
    from peft import PeftModel, get_peft_model

    start, ids = models.llama(), models.tokens()

    def script(run):
        model = get_peft_model(run.spread(start, LAYER), lora(modules_to_save=["model.norm"]))
        if again and run.mesh:
            om.parallelize(model, run.mesh)
        optimizer = adamw(model)
        for _ in range(2):
            model(ids, labels=ids).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        model.save_pretrained(run.folder)
        run.assert_on_workers(model, optimizer)
        with torch.no_grad():
            with model.disable_adapter():
                assert_same(model(ids).logits, start(ids).logits)
            tuned = model(ids).logits
            loaded = PeftModel.from_pretrained(run.spread(start, LAYER), run.folder, torch_device="cpu")
            merged = model.merge_and_unload()
            logits = [tuned, loaded(ids).logits, merged(ids).logits]
        run.assert_on_workers(loaded)
        run.assert_on_workers(merged)
        return *logits, *values(merged), *saved(run.folder / "adapter_model.safetensors")

    compare(script)

"""Training libraries, with their defaults, on a host with several cards. Each must give what a plain loop gives."""

import copy

import pytest
import torch
import torch.nn.functional as F

import onemesh as om
from tests.compare import assert_same
from tests.parallel import models

ROWS, STEPS, RATE = 4, 3, 0.1


@pytest.fixture
def job(make_mesh, monkeypatch):
    """A model on a mesh, its data, the sizes of the pieces that it is given, and the same after a plain loop."""
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
    theirs, data, pieces = models.llama(), models.tokens(ROWS * STEPS), []
    ours = om.parallelize(copy.deepcopy(theirs), make_mesh((2,), ["fsdp"]))
    ours.lm_head.register_forward_pre_hook(
        lambda _, inputs: pieces.append([s[0] for s in inputs[0].local_shapes])
    )
    optimizer = torch.optim.SGD(theirs.parameters(), RATE)
    for ids in data.split(ROWS):
        theirs(ids, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    def check(tolerance=1e-5):
        assert pieces[:STEPS] == [[ROWS // 2] * 2] * STEPS
        assert all(isinstance(p, om.Tensor) for p in ours.parameters())
        assert_same(list(ours.parameters()), list(theirs.parameters()), rtol=0, atol=tolerance)

    yield ours, data, check
    from accelerate.state import AcceleratorState

    AcceleratorState._reset_state(reset_partial_state=True)


@pytest.mark.parametrize("precision", [{}, {"bf16": True}, {"fp16": True}], ids=str)
def test_trainer(job, precision, tmp_path):
    from transformers import Trainer, TrainingArguments

    class InOrder(Trainer):
        def _get_train_sampler(self, *args):
            return torch.utils.data.SequentialSampler(self.train_dataset)

    model, data, check = job
    plain_sgd = {"optim": "sgd", "learning_rate": RATE, "lr_scheduler_type": "constant", "max_grad_norm": 0}
    sizes = {"per_device_train_batch_size": ROWS, "per_device_eval_batch_size": ROWS, "max_steps": STEPS}
    arguments = TrainingArguments(
        tmp_path, report_to="none", disable_tqdm=True, **plain_sgd, **sizes, **precision
    )
    rows = [{"input_ids": ids, "labels": ids} for ids in data]
    trainer = InOrder(model, arguments, train_dataset=rows, eval_dataset=rows[:ROWS])
    assert trainer.train().global_step == STEPS and arguments.train_batch_size == ROWS
    check(5e-3 if precision else 1e-5)
    expected = model(data[:ROWS], labels=data[:ROWS]).loss.item()
    assert trainer.evaluate()["eval_loss"] == pytest.approx(expected, rel=1e-2)


@pytest.mark.parametrize("precision", ["no", "fp16"])
def test_accelerate(job, precision):
    from accelerate import Accelerator

    (model, data, check), accelerator = job, Accelerator(mixed_precision=precision)
    loader = torch.utils.data.DataLoader(data, ROWS)
    model, optimizer, loader = accelerator.prepare(model, torch.optim.SGD(model.parameters(), RATE), loader)
    for ids in loader:
        assert ids.is_cuda
        accelerator.backward(model(ids, labels=ids).loss)
        optimizer.step()
        optimizer.zero_grad()
    check(1e-5 if precision == "no" else 5e-3)


@pytest.mark.filterwarnings("ignore:.*(does not have many workers|is deprecated)")
@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_lightning(job, precision, tmp_path):
    import lightning

    class Task(lightning.LightningModule):
        def __init__(self, model):
            super().__init__()
            self.model = model

        def training_step(self, ids):
            loss = F.cross_entropy(self.model(ids).logits[:, :-1].flatten(0, 1), ids[:, 1:].flatten())
            self.log("loss", loss, on_epoch=True)
            return loss

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), RATE)

    model, data, check = job
    quiet = {"logger": False, "enable_progress_bar": False, "default_root_dir": tmp_path}
    task, loader = Task(model), torch.utils.data.DataLoader(data, ROWS)
    lightning.Trainer(max_epochs=1, precision=precision, **quiet).fit(task, loader)
    check(1e-5 if precision == "32-true" else 5e-3)
    if torch.cuda.device_count() > 1:
        with pytest.raises(ValueError, match=r"would start the script 2 times.*devices=1"):
            lightning.Trainer(devices=2, **quiet).fit(task, loader)


@pytest.mark.parametrize("options", [{"fused": True}, {"foreach": False}], ids=str)
def test_an_optimizer_whose_state_began_on_one_card(make_mesh, options):
    """As when Trainer resumes with adapters that reach the workers only at the model's first call."""
    theirs, x = torch.nn.Sequential(torch.nn.Linear(5, 8)), torch.randn(ROWS, 5)
    theirs.scale = torch.nn.Parameter(torch.tensor(2.0))
    ours = copy.deepcopy(theirs).cuda()
    for model, first in (theirs, x), (ours, x.cuda()):
        optimizer = torch.optim.AdamW(model.parameters(), RATE, **options)
        for rows in first, x:
            (model(rows) * model.scale).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            if model is ours and rows is first:
                om.parallelize(ours, make_mesh((2,), ["dp"]))
    assert_same(list(ours.parameters()), list(theirs.parameters()))

"""What people do in and around their modules, as pieces from which `test_habits.py` builds training runs.

`INSIDE` wraps a block's computation, `CHANGES` alters the model at some point of the run, and `AROUND` wraps the loss.
"""

import copy
import functools
import io

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune
from torch.optim.swa_utils import AveragedModel
from torch.utils.checkpoint import checkpoint

WIDTH = 6
INSIDE, CHANGES, AROUND = [], [], []


def among(habits):
    return lambda habit: habits.append(habit) or habit


def randn(*shape):
    return torch.randn(shape, dtype=torch.float64)


def linear(inputs=WIDTH, outputs=WIDTH):
    return nn.Linear(inputs, outputs, dtype=torch.float64)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = linear(WIDTH, 10), linear(10, WIDTH)
        self.scale = nn.Parameter(1 + randn(WIDTH) / 4)
        self.register_buffer("table", randn(2, WIDTH))
        self.register_buffer("row", self.table[1])
        self.register_buffer("mean", randn(WIDTH))
        self.habits, self.kept = [], None

    def compute(self, x):
        return x + self.down(self.up(x).tanh()) * self.scale

    def forward(self, x, extra):
        call = self.compute
        for habit in self.habits:
            call = functools.partial(habit, self, call, extra)
        return call(x)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.blocks, self.last = linear(), nn.ModuleList(Block() for _ in range(3)), linear()

    def forward(self, x, extra):
        return self.features(x, extra)

    def features(self, x, extra):
        x = self.first(x)
        for block in self.blocks:
            x = block(x, extra)
        return self.last(x)


@among(INSIDE)
def fills_containers(block, call, extra, x):
    extra["log"].append(y := call(x))
    extra["cache"]["y"] = torch.cat([extra["cache"]["y"][:, -1:], y], 1)
    return y + extra["cache"]["y"].mean(1, keepdim=True)


@among(INSIDE)
def replaces_an_item(block, call, extra, x):
    extra["mask"] = extra["mask"] * 0.5
    return call(x) + extra["mask"]


@among(INSIDE)
def writes_an_argument(block, call, extra, x):
    extra["state"].mul_(0.5).add_(x.detach())
    return call(x) + extra["state"]


@among(INSIDE)
def writes_a_view_of_an_argument(block, call, extra, x):
    extra["state"][-1, :, 1:4] += 1
    extra["state"].transpose(0, 2)[0] = x.detach().sum(2).t()
    return call(x) + extra["state"].mean(0)


@among(INSIDE)
def writes_an_argument_by_data(block, call, extra, x):
    extra["state"].data.add_(0.25)
    return call(x) + extra["state"]


@among(INSIDE)
def writes_an_alias(block, call, extra, x):
    extra["part"].sub_(x.detach()[..., :2])
    return call(x) + extra["state"] + extra["same"]


@among(INSIDE)
def adds_to_a_total(block, call, extra, x):
    extra["total"] += (y := call(x)).sum(1)
    return y


@among(INSIDE)
def writes_its_input(block, call, extra, x):
    x[..., 0] *= 0.5
    return call(F.leaky_relu(x, inplace=True).clone())


@among(INSIDE)
def keeps_state(block, call, extra, x):
    y = call(x) if block.kept is None else call(x) + block.kept.mean(0)
    block.kept = y.detach()[:, 0]
    return y


@among(INSIDE)
def keeps_an_argument(block, call, extra, x):
    before, block.mask = getattr(block, "mask", x.detach()), extra["mask"]
    return call(x) + before.mean()


@among(INSIDE)
def writes_a_view_of_a_buffer(block, call, extra, x):
    block.row.lerp_(x.detach().mean((0, 1)), 0.5)
    return call(x) + block.table.sum(0)


@among(INSIDE)
def assigns_a_buffer(block, call, extra, x):
    block.mean = 0.5 * block.mean + x.detach().mean((0, 1))
    return call(x) - block.mean


@among(INSIDE)
def normalises_the_batch(block, call, extra, x):
    variance = torch.ones(WIDTH, dtype=x.dtype)
    return F.batch_norm(call(x).transpose(1, 2), block.mean, variance, training=True, eps=0.1).transpose(1, 2)


@among(INSIDE)
def clamps_its_weight(block, call, extra, x):
    block.scale.data.clamp_(0.9, 1.1)
    return call(x)


@among(INSIDE)
def checkpoints(block, call, extra, x):
    return checkpoint(call, x, use_reentrant=False)


@among(INSIDE)
def checkpoints_reentrantly(block, call, extra, x):
    return checkpoint(call, x, use_reentrant=True)


@among(INSIDE)
def has_a_part_without_gradients(block, call, extra, x):
    with torch.no_grad():
        target = block.eval().compute(x)
    block.train()
    return call(x) - target / 2


@among(INSIDE)
def calls_functionally(block, call, extra, x):
    halved = {name: p / 2 for name, p in block.up.named_parameters()}
    return call(x) + torch.func.functional_call(block.up, halved, (x,))[..., :WIDTH]


@among(INSIDE)
def runs_twice(block, call, extra, x):
    return call(call(x) / 2)


@among(INSIDE)
def is_skipped_at_times(block, call, extra, x):
    return x if extra["step"] % 2 else call(x)


@among(INSIDE)
def routes_rows(block, call, extra, x):
    y, chosen = call(x).clone(), x[:, 0, 0] > 0
    y[chosen] = block.compute(x[chosen])
    return y


@among(INSIDE)
def hooks_its_input(block, call, extra, x):
    if x.requires_grad:
        x.register_hook(lambda gradient: gradient.clamp(-0.01, 0.01))
        x.retain_grad()
        extra["retained"].append(x)
    return call(x)


@among(INSIDE)
def differentiates(block, call, extra, x):
    with torch.enable_grad():
        x = x if x.requires_grad else x.clone().requires_grad_()
        (slope,) = torch.autograd.grad(block.compute(x).sum(), x, create_graph=True)
    return call(x) + slope


@among(CHANGES)
def hook_a_parameter(run, block):
    if block.scale.requires_grad:
        block.scale.register_hook(lambda gradient: run.see(gradient) or gradient.clamp(-0.01, 0.01))


@among(CHANGES)
def step_in_backward(run, block):
    def step(parameter):
        run.see(parameter.grad)
        parameter.data.sub_(parameter.grad, alpha=0.1)
        parameter.grad = None

    if run.model.first.bias.requires_grad:
        run.model.first.bias.register_post_accumulate_grad_hook(step)


@among(CHANGES)
def hook_forward(run, block):
    block.register_forward_pre_hook(lambda _, args: (args[0] * 0.9, *args[1:]))
    block.register_forward_hook(lambda _, args, y: run.see(args[0], y) or y + args[0] / 4)
    run.model.register_forward_hook(lambda _, args, y: y + args[1]["mask"])


@among(CHANGES)
def hook_backward(run, block):
    block.register_full_backward_pre_hook(lambda _, outputs: (outputs[0] * 2,))
    block.register_full_backward_hook(lambda _, inputs, outputs: run.see(inputs, outputs))


class Tagged(nn.Parameter):
    pass


@among(CHANGES)
def subclass_a_parameter(run, block):
    block.scale = Tagged(1 + randn(WIDTH) / 4)


@among(CHANGES)
def tie_layers(run, block):
    run.model.last.weight = run.model.first.weight
    block.scale = run.model.blocks[0].scale


@among(CHANGES)
def tie_transposed(run, block):
    block.down.weight = nn.Parameter(block.up.weight.detach().t())


@among(CHANGES)
def share_data(run, block):
    block.scale.data = run.model.last.weight.data[1]


@among(CHANGES)
def flatten_parameters(run, block):
    flat = nn.utils.parameters_to_vector(block.parameters()).detach()
    nn.utils.vector_to_parameters(flat, block.parameters())
    run.after_step.append(lambda: run.see(flat.mul_(0.9)))


@among(CHANGES)
def flatten_gradients(run, block):
    sizes = [p.numel() for p in block.parameters()]
    flat = run.model.first.bias.new_zeros(sum(sizes))
    for parameter, piece in zip(block.parameters(), flat.split(sizes)):
        parameter.grad = piece.view_as(parameter)
    run.set_to_none = False
    run.after_step.append(lambda: run.see(flat))


class Doubled(nn.Module):
    def forward(self, weight):
        return 2 * weight.tanh()


@among(CHANGES)
def parametrize_a_weight(run, block):
    parametrize.register_parametrization(block.up, "weight", Doubled())


@among(CHANGES)
def weight_norm(run, block):
    parametrizations.weight_norm(block.down)


@among(CHANGES)
def weight_norm_by_hook(run, block):
    nn.utils.weight_norm(block.up)


@among(CHANGES)
def spectral_norm(run, block):
    layer = parametrizations.spectral_norm(block.down)
    with torch.no_grad():  # The workers draw other numbers.
        for vector in layer.buffers():
            vector.copy_(F.normalize(torch.arange(1.0, len(vector) + 1), dim=0))


@among(CHANGES)
def prune_a_weight(run, block):
    prune.custom_from_mask(block.down, "weight", randn(WIDTH, 10) > -1)


@among(CHANGES)
def make_weights_permanent(run, block):
    parametrize.register_parametrization(block.up, "bias", Doubled())
    parametrize.remove_parametrizations(block.up, "bias")


@among(CHANGES)
def swap_in_an_average(run, block):
    averages = {p: p.detach().clone() for p in block.parameters()}

    def evaluate():
        originals = {p: p.data for p in averages}
        for parameter, average in averages.items():
            parameter.data = average.mul_(0.5).add_(parameter.data, alpha=0.5)
        run.evaluate(run.model)
        for parameter, original in originals.items():
            # A plain tensor that is assigned to `data` is copied, so it misses what the model writes there.
            averages[parameter], parameter.data = parameter.data, original

    run.after_step.append(evaluate)


@among(CHANGES)
def average_a_copy(run, block):
    average = AveragedModel(block.up)
    run.after_step.append(lambda: average.update_parameters(block.up) or run.see(average(randn(3, WIDTH))))


@among(CHANGES)
def assign_data(run, block):
    block.up.bias.data = randn(10)
    run.model.last.weight.data = run.model.last.weight.data * 0.9
    block.scale.data[::2] = 1


@among(CHANGES)
def freeze(run, block):
    block.requires_grad_(False)
    run.after_step.append(lambda: block.up.requires_grad_())


@among(CHANGES)
def use_a_block_twice(run, block):
    run.model.blocks.append(block)


@among(CHANGES)
def add_layers(run, block):
    run.model.blocks.insert(1, Block())
    block.unused = linear()


@among(CHANGES)
def replace_a_layer(run, block):
    block.down = nn.Sequential(block.down, linear())
    run.model.last = linear()


@among(CHANGES)
def reorder_blocks(run, block):
    run.model.blocks = run.model.blocks[::-1]


@among(CHANGES)
def move(run, block):
    run.model.cpu().to("cpu", torch.float64)


@among(CHANGES)
def convert(run, block):
    run.model.float().double()


@among(CHANGES)
def go_on_with_a_copy(run, block):
    run.model, run.optimizer = copy.deepcopy((run.model, run.optimizer))


@among(CHANGES)
def parallelize_again(run, block):
    run.spread(run.model)


def through_a_file(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


@among(CHANGES)
def load_weights(run, block):
    run.model.load_state_dict({name: x * 0.9 for name, x in through_a_file(run.model.state_dict()).items()})


@among(CHANGES)
def assign_weights(run, block):
    run.model.load_state_dict({name: x * 0.9 for name, x in run.model.state_dict().items()}, assign=True)


@among(CHANGES)
def assign_plain_weights(run, block):
    block.load_state_dict({name: randn(*x.shape) / 2 for name, x in block.state_dict().items()}, assign=True)


@among(CHANGES)
def resume_the_optimizer(run, block):
    state, groups = through_a_file(run.optimizer.state_dict()), run.optimizer.param_groups
    run.optimizer = type(run.optimizer)([{"params": group["params"]} for group in groups])
    run.optimizer.load_state_dict(state)


@among(CHANGES)
def clip_gradients(run, block):
    run.before_step.append(lambda: run.see(nn.utils.clip_grad_norm_(run.model.parameters(), 0.1)))


@among(CHANGES)
def assign_gradients(run, block):
    def assign():
        block.scale.grad = randn(WIDTH)
        if block.up.bias.grad is not None:
            block.up.bias.grad.data = block.up.bias.grad.data / 2

    run.before_step.append(assign)


@among(CHANGES)
def evaluate(run, block):
    run.after_step.append(lambda: run.evaluate(run.model, torch.inference_mode))


@among(AROUND)
def by_another_method(run, loss, model, x, extra):
    return loss(run.model.features, x, extra)


@among(AROUND)
def by_keywords(run, loss, model, x, extra):
    return loss(lambda x, extra: run.model.features(extra=extra, x=x), x, extra)


@among(AROUND)
def with_other_weights(run, loss, model, x, extra):
    weights = {name: p * 0.9 for name, p in run.model.named_parameters()}
    return loss(lambda *args: torch.func.functional_call(run.model, weights, args), x, extra)


@among(AROUND)
def with_the_model_checkpointed(run, loss, model, x, extra):
    return loss(functools.partial(checkpoint, model, use_reentrant=False), x, extra)


@among(AROUND)
def with_two_passes(run, loss, model, x, extra):
    return loss(model, x, extra) + loss(model, x.flip(0), extra)


@among(AROUND)
def with_two_backward_passes(run, loss, model, x, extra):
    (result := loss(model, x, extra)).backward(retain_graph=True)
    return result


@among(AROUND)
def with_a_gradient_penalty(run, loss, model, x, extra):
    result = loss(model, x := x.detach().requires_grad_(), extra)
    weights = [p for p in run.model.last.parameters() if p.requires_grad]
    slopes = torch.autograd.grad(result, [x, *weights], create_graph=True)
    return result + sum(slope.square().sum() for slope in slopes) / 100


@among(AROUND)
def with_weight_decay(run, loss, model, x, extra):
    return loss(model, x, extra) + sum(p.square().sum() for p in run.model.parameters()) / 100


@among(AROUND)
def with_its_own_output(run, loss, model, x, extra):
    return loss(model, model(x, extra).tanh(), extra)

"""What cannot be translated is an error before training, with its module, line and rewrite."""

import functools
import random
import re

import numpy as np
import pytest
import torch
from support.torch_jobs import assert_trains_alike, batches_of, program_for, with_sgd
from torch import nn

import tpufit

BATCH = batches_of((5,))[0]
SEEN = []


def inside(forward):
    """A model whose module `block` runs `forward`."""

    def __init__(self):
        nn.Module.__init__(self)
        self.weight, self.plain = nn.Parameter(torch.ones(3)), torch.zeros(3)
        self.calls, self.last, self.log = 0, None, []
        self.rng = np.random.default_rng(0)

    net = nn.Sequential(nn.Linear(5, 3))
    net.add_module(
        "block", type("Block", (nn.Module,), {"__init__": __init__, "forward": forward})()
    )
    return net


def refusal(parts):
    with pytest.raises(tpufit.TpufitError) as raised:
        program_for(lambda: parts, BATCH).train_call().trace()
    return raised.value


def branches(self, x):
    return x if x.sum() > 0 else -x


def prints_a_value(self, x):
    return (x.max().item(), x)[1]


def scales_by_a_value(self, x):
    return x / float(x.max())


def uses_numpy(self, x):
    return x + torch.tensor(x.detach().numpy())


def selects(self, x):
    return x + x[x > 0].mean()


def has_no_rule(self, x):
    return x + torch.linalg.eig(x[:3]).eigenvalues.real


def counts(self, x):
    return x * (vars(self).update(calls=self.calls + 1) or self.calls)


def remembers(self, x):
    return vars(self).update(last=x if self.last is None else x + self.last.detach()) or self.last


def logs(self, x):
    return self.log.append(x) or x


def draws_with_python(self, x):
    return x * random.random()


def draws_with_numpy(self, x):
    return x * np.random.beta(1, 1)


def draws_with_its_own(self, x):
    return x * self.rng.random()


def hooks_a_tensor(self, x):
    return (x.register_hook(lambda gradient: -gradient), x)[1]


def clamps_its_weight(self, x):
    return self.weight.data.clamp_(0, 1) * 0 + x * self.weight


def takes_a_gradient(self, x):
    return torch.autograd.grad(x.square().sum(), x, create_graph=True)[0]


def changes_a_plain_tensor(self, x):
    return x + self.plain.add_(1)


@pytest.mark.parametrize(
    ("forward", "cause", "rewrite"),
    [
        (branches, "branches on a tensor's value", "torch.where"),
        (prints_a_value, "value into Python", ".item()"),
        (scales_by_a_value, "into Python", ".item()"),
        (uses_numpy, "into Python", ".numpy()"),
        (selects, "shape depends on the data", "mask.sum()"),
        (has_no_rule, "aten.linalg_eig", "other operations"),
        (counts, "changes `calls`", "register_buffer"),
        (remembers, "changes `last`", "register_buffer"),
        (logs, "changes `log`", "Return what you need"),
        (draws_with_python, "random numbers", "torch.rand"),
        (draws_with_numpy, "random numbers", "torch.rand"),
        (draws_with_its_own, "changes `rng`", "register_buffer"),
        (hooks_a_tensor, "hooks a tensor's gradient", "autograd.Function"),
        (takes_a_gradient, "takes a gradient", "one backward pass"),
        (clamps_its_weight, "trained parameter block.weight", "parametrize"),
        (changes_a_plain_tensor, "neither a parameter nor a buffer", "register_buffer"),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_a_forward_that_cannot_be_translated(forward, cause, rewrite):
    error = refusal(with_sgd(inside(forward)))
    assert (error.code, cause in error.message, rewrite in error.fix) == (
        "unsupported-op",
        True,
        True,
    )
    assert error.message.startswith("The module block ")
    line = int(re.search(r"test_refusals\.py:(\d+)", error.message)[1])
    assert line - forward.__code__.co_firstlineno in (0, 1)


class Keeper:
    def __init__(self):
        self.seen = {}

    def hook(self, module, inputs, output):
        self.seen["last"] = output
        return output


@pytest.mark.parametrize(
    "attach",
    [
        lambda layer: layer.register_forward_hook(lambda module, x, y: SEEN.append(y)),
        lambda layer: layer.register_forward_hook(lambda module, x, y: SEEN.append(y) or y),
        lambda layer: layer.register_forward_pre_hook(lambda module, x: print("called")),
        lambda layer: layer.register_forward_hook(Keeper().hook),
        lambda layer: layer.register_forward_hook(
            functools.partial(lambda kept, module, x, y: kept.append(y) or y, [])
        ),
        lambda layer: layer.register_forward_hook(lambda m, x, y: setattr(m, "seen", y) or y),
        lambda layer: layer.register_full_backward_hook(lambda *gradients: None),
        lambda layer: layer.weight.register_hook(lambda gradient: 0 * gradient),
    ],
)
def test_a_hook_with_side_effects(attach):
    net = nn.Sequential(nn.Identity(), nn.Linear(5, 3))
    attach(net[1])
    error = refusal(with_sgd(net))
    assert re.match(
        r"The module 1(\.weight)? has a .*hook.*\n.*test_refusals\.py:\d+", error.message
    )


def test_a_hook_that_only_changes_the_output_is_kept():
    def make():
        net = nn.Linear(5, 3)
        net.register_forward_hook(lambda module, x, y: y.tanh())
        net.register_forward_pre_hook(lambda module, x: (2 * x[0],))
        return with_sgd(net)

    assert_trains_alike(make, batches_of((5,)))


def test_a_loss_is_held_to_the_same_rules():
    def loss(outputs, y):
        return nn.functional.cross_entropy(outputs[y > 0], y[y > 0])

    error = refusal(with_sgd(nn.Linear(5, 3), loss=loss))
    assert "shape depends on the data" in error.message and "outputs[y > 0]" in error.message
    drawing = refusal(with_sgd(nn.Linear(5, 3), loss=lambda x, y: x.sum() * random.random()))
    assert "random numbers" in drawing.message


@pytest.mark.parametrize("key", ["calls", "last", "new"])
def test_a_loss_may_not_read_what_forward_kept(key):
    net = inside(lambda self, x: setattr(self, key, x.square().mean()) or x)
    error = refusal(with_sgd(net, loss=lambda out, y: out.mean() + getattr(net.block, key, 0)))
    assert error.message.startswith(f"The module block keeps `{key}` for the loss")
    assert "getattr(net.block" in error.message


def test_pytorchs_warning_of_a_broadcast_loss_is_passed_on(capsys):
    program_for(lambda: with_sgd(nn.Linear(5, 1), loss=nn.MSELoss()), (BATCH[0], BATCH[0][:, 0]))
    assert "Using a target size (torch.Size([8]))" in "".join(capsys.readouterr())


def test_a_margin_that_gets_no_labels_is_reported(capsys):
    class Margin(nn.Linear):
        def forward(self, x, label=None):
            return super().forward(x) - (0 if label is None else torch.eye(3)[label])

    for batch, is_said in ((BATCH, True), ((BATCH, BATCH[1]), False)):
        program_for(lambda: with_sgd(Margin(5, 3)), batch)
        assert ("forward takes `label`" in "".join(capsys.readouterr())) == is_said


def test_fit_writes_nothing_and_check_says_cannot_compile(tmp_path):
    job = tpufit.Job(model=lambda: tpufit.from_torch(**with_sgd(inside(branches))), data=BATCH)
    with pytest.raises(tpufit.TpufitError, match="The module block"):
        tpufit.fit(job, tmp_path / "run")
    assert not (tmp_path / "run").exists()
    report = tpufit.check(job, "v5e-8")
    assert report.verdict == "cannot_compile" and "module block" in report.findings[0].message


class OwnStep(torch.optim.AdamW):
    def step(self, closure=None):
        return super().step(closure)


def foreign(net):
    return torch.optim.SGD(nn.Linear(2, 2).parameters(), 0.1)


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        (lambda net: {"optimizer": torch.optim.Adamax(net.parameters())}, "Adamax has a step"),
        (lambda net: {"optimizer": OwnStep(net.parameters())}, "OwnStep has a step"),
        (lambda net: {"optimizer": foreign(net)}, "2 parameters that neither"),
        (lambda net: {"optimizer": "adam"}, "optimizer is 'adam'"),
        (lambda net: {"scheduler": torch.optim.lr_scheduler.StepLR(foreign(net), 1)}, "made over"),
        (lambda net: {"loss": nn.CrossEntropyLoss}, "loss is <class"),
        (lambda net: {"loss": lambda outputs, y: 0.0}, "returned a float"),
        (lambda net: {"loss": None}, "labels"),
        (lambda net: {"clip_norm": 0}, "clip_norm is 0"),
        (lambda net: {"scheduler_interval": "batch"}, "'step', 'epoch'"),
        (lambda net: {"monitor": "val_loss"}, "no scheduler watches"),
        (
            lambda net: {"net": net.requires_grad_(False)},
            "no parameter of the optimizer a gradient",
        ),
        (lambda net: with_sgd(nn.LazyLinear(3)), "no values yet"),
        (lambda net: with_sgd(nn.Linear(4, 3)), "does not accept examples of x: float32[5]"),
    ],
)
def test_what_is_given_to_from_torch_is_checked(changes, said):
    net = nn.Linear(5, 3)
    assert said in str(refusal(with_sgd(net) | changes(net)))


def test_metrics_may_be_none():
    assert tpufit.from_torch(**with_sgd(nn.Linear(5, 3)) | {"metrics": None})._metrics == ()


@pytest.mark.parametrize("model", [nn.Linear(5, 3), lambda: nn.Linear(5, 3)])
def test_a_bare_module_is_shown_from_torch(tmp_path, model):
    with pytest.raises(tpufit.TpufitError, match=r"(?s)bare PyTorch module.*tpufit\.from_torch\("):
        tpufit.fit(tpufit.Job(model=model, data=BATCH), tmp_path)


def test_weights_need_a_loss_for_each_example(tmp_path):
    parts = with_sgd(nn.Linear(5, 3), loss=lambda outputs, y: outputs.mean())
    job = tpufit.Job(model=tpufit.from_torch(**parts), data=BATCH, class_weight={0: 2.0})
    with pytest.raises(tpufit.TpufitError, match='reduction="none"'):
        tpufit.fit(job, tmp_path)


def test_a_buffer_that_changes_in_eval_mode_is_reported(capsys):
    net = inside(lambda self, x: x + self.seen.add_(1))
    net.block.register_buffer("seen", torch.zeros(()))
    program_for(lambda: with_sgd(net), BATCH)
    assert "changes block.seen in eval mode" in capsys.readouterr().err


@pytest.mark.parametrize("is_frozen", [False, True])
def test_a_module_left_in_eval_mode_is_reported_unless_frozen(capsys, is_frozen):
    net = nn.Sequential(nn.Sequential(nn.Linear(5, 4), nn.Dropout()), nn.Linear(4, 3))
    net[0].eval().requires_grad_(not is_frozen)
    program_for(lambda: with_sgd(net), BATCH)
    assert ("In eval mode while the rest trains" in capsys.readouterr().err) != is_frozen


def test_a_schedule_may_not_turn_momentum_on(tmp_path):
    class Warming(torch.optim.lr_scheduler.LRScheduler):
        def get_lr(self):
            self.optimizer.param_groups[0]["momentum"] = 0.1 * self.last_epoch
            return self.base_lrs

    net = nn.Linear(5, 3)
    optimizer = torch.optim.SGD(net.parameters(), 0.1)
    parts = with_sgd(net, optimizer=optimizer, scheduler=Warming(optimizer))
    with pytest.raises(tpufit.TpufitError, match="momentum"):
        tpufit.fit(tpufit.Job(model=tpufit.from_torch(**parts), data=BATCH, epochs=2), tmp_path)

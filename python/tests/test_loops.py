"""Small loops under the context manager: more kinds of fault, and designs that look like faults."""

import copy
import weakref

import gradzoo
import pytest
import torch
import torch.nn.functional as F
from accelerate import Accelerator
from torch import nn

ALL = ["0.bias", "0.weight", "2.bias", "2.weight"]
FIRST, LAST = ALL[:2], ALL[2:]


def network():
    return nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 4))


def loss_of(model, dtype=torch.float32):
    x = torch.randn(16, 8, dtype=dtype)
    return F.mse_loss(model(x), x[:, :4].sin())


def train(model, optimizer, steps=20, before_step=lambda: None, after_step=lambda: None, loss=loss_of):
    for _ in range(steps):
        optimizer.zero_grad()
        loss(model).backward()
        before_step()
        optimizer.step()
        after_step()


def adam(parameters, **options):
    return torch.optim.AdamW(parameters, **{"lr": 1e-2} | options)


def failures(loop, **options):
    """The tensors of each finding, without the name of their model. It is empty only for a pass."""
    with gradzoo.watch(**options) as run:
        loop()
    assert run.passed == (not run.findings), str(run)
    return {own.kind: sorted(name.removeprefix("model.") for name in own.params) for own in run.findings}


def never_cleared():
    model = network()
    optimizer = adam(model.parameters())
    for _ in range(20):
        loss_of(model).backward()
        optimizer.step()


def never_stepped():
    model = network()
    optimizer = adam(model.parameters())
    for _ in range(20):
        optimizer.zero_grad()
        loss_of(model).backward()


def never_backward():
    model = network()
    optimizer = adam(model.parameters())
    for _ in range(20):
        loss_of(model)
        optimizer.step()


def clips_a_spent_iterator(clip=lambda *arguments: nn.utils.clip_grad_norm_(*arguments)):
    model = network()
    parameters = filter(lambda own: own.requires_grad, model.parameters())
    train(model, adam(parameters), before_step=lambda: clip(parameters, 1.0))


def clip_by_accelerate(*arguments):
    Accelerator(cpu=True).clip_grad_norm_(*arguments)


def clips_after_the_step():
    model = network()
    train(model, adam(model.parameters()), after_step=lambda: nn.utils.clip_grad_value_(model.parameters(), 1.0))


def head_replaced_after_the_optimizer():
    model = network()
    optimizer = adam(model.parameters())
    model[2] = nn.Linear(32, 4)
    train(model, optimizer)


def unfrozen_after_the_optimizer():
    model = network()
    model[0].requires_grad_(False)
    optimizer = adam(model[2].parameters())
    train(model, optimizer, steps=10)
    model[0].requires_grad_(True)
    train(model, optimizer, steps=10)


def bare_parameter_outside_the_optimizer():
    model, temperature = network(), nn.Parameter(torch.ones(()))
    train(model, adam(model.parameters()), loss=lambda model: loss_of(lambda x: model(x) * temperature))


def one_group_without_a_rate():
    model = network()
    train(model, adam([{"params": model[0].parameters(), "lr": 0.0}, {"params": model[2].parameters()}]))


def gradients_zeroed_in_place():
    model = network()
    train(model, adam(model.parameters()), before_step=lambda: model[0].zero_grad(set_to_none=False))


def weights_put_back():
    model = network()
    first = copy.deepcopy(model[0].state_dict())
    train(model, adam(model.parameters()), after_step=lambda: model[0].load_state_dict(first))


def frozen_with_an_old_gradient():
    model = network()
    optimizer = adam(model.parameters())
    for step in range(30):
        model[0].requires_grad_(step < 5)
        optimizer.zero_grad(set_to_none=False)
        loss_of(model).backward()
        optimizer.step()


def rows_masked_by_a_hook(weight_decay=0.1):
    model = network()
    model[0].weight.register_hook(lambda gradient: gradient * (torch.arange(32) < 8)[:, None])
    train(model, adam(model.parameters(), weight_decay=weight_decay))


def frozen_norm(is_training=True):
    model = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Linear(8, 4))
    model[:2].requires_grad_(False).train(is_training)
    train(model, adam(model[2].parameters()))


def few_elements_move_in_bf16():
    model = network().bfloat16()
    model[0].bias.requires_grad_(False), model[2].bias.requires_grad_(False)
    train(model, adam(model.parameters(), lr=3e-5), loss=lambda model: loss_of(model, torch.bfloat16))


def schedule_runs_out():
    model = network()
    optimizer = adam(model.parameters())
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: max(0, 1 - step / 20))
    train(model, optimizer, steps=100, after_step=schedule.step)


def tied(untie):
    model = nn.Sequential(nn.Linear(8, 8, bias=False), nn.Tanh(), nn.Linear(8, 8, bias=False), nn.Linear(8, 4))
    model[2].weight = model[0].weight
    untie(model)
    train(model, adam(model.parameters()))


def by_hand(sign=-1, layers=slice(None)):
    model = network()
    for _ in range(20):
        model.zero_grad()
        loss_of(model).backward()
        for parameter in model[layers].parameters():
            parameter.data.add_(parameter.grad, alpha=sign * 0.02)


def second_phase(make):
    model = network()
    train(model, adam(model.parameters()), steps=5)
    train(model, make(model), steps=30)


class Idle(torch.optim.SGD):
    def __init__(self, parameters):
        super().__init__(parameters)
        self.step = lambda: None


def overflows_later(step):
    model, scaler = network(), torch.amp.GradScaler("cpu")
    optimizer = adam(model.parameters())
    for number in range(40):
        optimizer.zero_grad()
        scaler.scale(loss_of(model) * (1 if number < 5 else torch.inf)).backward()
        step(scaler, optimizer, number)


def scaled_step(scaler, optimizer, _):
    scaler.step(optimizer)
    scaler.update()


def norm_wakes_up():
    model = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Linear(8, 4))
    model[:2].requires_grad_(False).eval()
    optimizer = adam(model[2].parameters())
    train(model, optimizer)
    train(model.train(), optimizer, steps=10)


def head_replaced_late():
    model = network()
    optimizer = adam(model.parameters())
    train(model, optimizer, steps=70)
    model[2] = nn.Linear(32, 4)
    train(model, optimizer, steps=4)


def diverges():
    model = network()
    train(model, torch.optim.SGD(model.parameters(), lr=1e4), steps=30)


FAULTS = {
    "never cleared": (never_cleared, {"wrong-step": ALL}),
    "never stepped": (never_stepped, {"not-applied": ALL}),
    "never backward": (never_backward, {"no-gradient": ALL}),
    "spent iterator": (clips_a_spent_iterator, {"wrong-step": []}),
    "spent in accelerate": (lambda: clips_a_spent_iterator(clip_by_accelerate), {"wrong-step": []}),
    "late clipping": (clips_after_the_step, {"wrong-step": []}),
    "replaced head": (head_replaced_after_the_optimizer, {"not-applied": LAST}),
    "late unfreezing": (unfrozen_after_the_optimizer, {"not-applied": FIRST}),
    "bare parameter": (bare_parameter_outside_the_optimizer, {"not-applied": ["temperature"]}),
    "idle group": (one_group_without_a_rate, {"not-applied": FIRST}),
    "zeroed": (gradients_zeroed_in_place, {"not-applied": FIRST}),
    "put back": (weights_put_back, {"not-applied": FIRST}),
    "old gradient": (frozen_with_an_old_gradient, {"frozen-moved": FIRST}),
    "hooked mask": (rows_masked_by_a_hook, {"frozen-moved": ["0.weight"]}),
    "statistics": (frozen_norm, {"frozen-moved": ["1.running_mean", "1.running_var"]}),
    "bf16": (few_elements_move_in_bf16, {"rounded-away": ["0.weight", "2.weight"]}),
    "schedule": (schedule_runs_out, {"stalled": ALL}),
    "assigned": (
        lambda: tied(lambda model: model.load_state_dict(model.state_dict(), assign=True)),
        {"broken-tie": ["0.weight", "2.weight"]},
    ),
    "by hand, uphill": (lambda: by_hand(sign=1), {"uphill": ALL}),
    "by hand, in part": (lambda: by_hand(layers=slice(1, None)), {"not-applied": FIRST}),
    "no rate later": (lambda: second_phase(lambda model: adam(model.parameters(), lr=0)), {"not-applied": ALL}),
    "left out later": (lambda: second_phase(lambda model: adam(model[2].parameters())), {"not-applied": FIRST}),
    "no step later": (lambda: second_phase(lambda model: Idle(model.parameters())), {"not-applied": ALL}),
    "skips later": (lambda: overflows_later(scaled_step), {"non-finite": ALL}),
    "stops stepping": (lambda: overflows_later(lambda _, own, number: number < 5 and own.step()), {"stalled": ALL}),
    "norm wakes up": (norm_wakes_up, {"frozen-moved": ["1.running_mean", "1.running_var"]}),
    "replaced late": (head_replaced_late, {"not-applied": ["2.bias_2", "2.weight_2"]}),
    "diverges": (diverges, {"non-finite": ALL}),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_is_named(name):
    loop, expected = FAULTS[name]
    assert failures(loop) == expected


def plain(make=adam):
    model = network()
    train(model, make(model.parameters()), before_step=lambda: nn.utils.clip_grad_norm_(model.parameters(), 1.0))


def line_search():
    model, x = network().double(), torch.randn(16, 8).double()
    optimizer = torch.optim.LBFGS(model.parameters(), line_search_fn="strong_wolfe")

    def closure():
        optimizer.zero_grad()
        loss = F.mse_loss(model(x), x[:, :4])
        loss.backward()
        return loss

    for _ in range(30):
        optimizer.step(closure)


def maximises():
    model = network()
    train(model, adam(model.parameters(), maximize=True), loss=lambda model: -loss_of(model))


def adversaries():
    generator, critic = network(), nn.Sequential(nn.Linear(4, 16), nn.Tanh(), nn.Linear(16, 1))
    optimizers = adam(generator.parameters()), adam(critic.parameters())
    for step in range(100):
        optimizers[1].zero_grad()
        (F.softplus(critic(generator(torch.randn(16, 8)))) + F.softplus(-critic(torch.randn(16, 4)))).mean().backward()
        optimizers[1].step()
        if step % 5 == 4:
            optimizers[0].zero_grad()
            F.softplus(-critic(generator(torch.randn(16, 8)))).mean().backward()
            optimizers[0].step()


def unfreezes_gradually():
    model = network()
    optimizer = adam(model.parameters())
    for first, last in [(False, True), (True, True), (True, False)]:
        model[0].requires_grad_(first), model[2].requires_grad_(last)
        train(model, optimizer, steps=80)


def folds():
    for _ in range(3):
        model = network()
        train(model, adam(model.parameters()))


def late_loss_term():
    model, extra = network(), nn.Linear(8, 4)
    optimizer = adam([*model.parameters(), *extra.parameters()])
    train(model, optimizer, steps=100)
    train(model, optimizer, steps=60, loss=lambda model: loss_of(model) + loss_of(extra))


def master_weights():
    model = network().bfloat16()
    masters = [own.detach().float() for own in model.parameters()]
    optimizer = adam(masters)
    for _ in range(20):
        loss_of(model, torch.bfloat16).backward()
        for own, master in zip(model.parameters(), masters, strict=True):
            master.grad, own.grad = own.grad.float(), None
        optimizer.step()
        for own, master in zip(model.parameters(), masters, strict=True):
            own.data.copy_(master)


def sparse():
    model = nn.Embedding(1000, 8, sparse=True)
    optimizer = torch.optim.SparseAdam(model.parameters())
    train(model, optimizer, loss=lambda model: model(torch.randint(0, 50, (16,))).sin().sum())


def random_masks():
    model = network()
    train(model, adam(model.parameters()), before_step=lambda: model[0].weight.grad.mul_(torch.rand(32, 8) < 0.5))


def steps_in_the_backward_pass():
    model = network()
    optimizers = {own: adam([own]) for own in model.parameters()}

    def step(parameter):
        optimizers[parameter].step()
        optimizers[parameter].zero_grad()

    for own in model.parameters():
        own.register_post_accumulate_grad_hook(step)
    for _ in range(20):
        loss_of(model).backward()


def critic_whose_bias_cancels():
    generator, critic = network(), nn.Sequential(nn.Linear(4, 16), nn.Tanh(), nn.Linear(16, 1))
    optimizers = adam(generator.parameters()), adam(critic.parameters())
    for _ in range(20):
        fake = generator(torch.randn(16, 8))
        train(critic, optimizers[1], 1, loss=lambda own, x=fake: own(x.detach()).mean() - own(torch.ones(16, 4)).mean())
        train(critic, optimizers[0], 1, loss=lambda own, x=fake: -own(x).mean())


def clamped_temperature():
    model, scale = network(), nn.Parameter(torch.ones(()))
    optimizer = adam([*model.parameters(), scale])
    train(model, optimizer, after_step=lambda: scale.data.clamp_(max=1), loss=lambda own: loss_of(own) - scale)


def saliency_afterwards():
    model = network()
    train(model, adam(model.parameters()))
    for own in [model, copy.deepcopy(model)] * 5:
        loss_of(own).backward()


def shrinks():
    points = nn.Parameter(torch.randn(600, 3))
    optimizer = torch.optim.SGD([points], lr=0.1)
    train(points, optimizer, steps=1, loss=lambda own: own.sin().sum())
    points.data = points.data[:300].clone()
    train(points, optimizer, loss=lambda own: own.sin().sum())


class Subclass(torch.optim.Adam):
    def step(self, closure=None):
        return super().step(closure)


SOUND = {
    **{
        name: lambda name=name: plain(getattr(torch.optim, name))
        for name in ["Adam", "RMSprop", "Adadelta", "Adafactor"]
    },
    **{loop.__name__: loop for loop in [critic_whose_bias_cancels, clamped_temperature, saliency_afterwards, shrinks]},
    "subclass": lambda: plain(Subclass),
    "mask without decay": lambda: rows_masked_by_a_hook(weight_decay=0.0),
    "frozen norm in eval": lambda: frozen_norm(is_training=False),
    "tied": lambda: tied(lambda model: model.double().float()),
    "untied on purpose": lambda: tied(lambda model: setattr(model[2], "weight", nn.Parameter(torch.eye(8)))),
    **{
        loop.__name__: loop
        for loop in [by_hand, line_search, maximises, adversaries, unfreezes_gradually, folds, late_loss_term]
    },
    **{loop.__name__: loop for loop in [master_weights, sparse, random_masks, steps_in_the_backward_pass]},
}


@pytest.mark.parametrize("name", SOUND)
def test_a_design_passes_with_the_same_bits(name, monkeypatch):
    def last_draw():
        torch.manual_seed(0)
        losses = []
        original = torch.Tensor.backward
        with monkeypatch.context() as patch:
            patch.setattr(torch.Tensor, "backward", lambda loss: losses.append(loss.item()) or original(loss))
            SOUND[name]()
        return losses, torch.rand(1).item()

    watched = []
    assert failures(lambda: watched.append(last_draw())) == {}
    assert watched == [last_draw()]


def test_expectations_go_both_ways():
    def last_layer():
        model = network()
        model[0].requires_grad_(False)
        train(model, adam(model.parameters()))

    assert failures(last_layer, expect="2") == {}
    assert failures(last_layer, expect="*") == {"untracked": FIRST}
    assert failures(plain, expect="2") == {"frozen-moved": FIRST}
    assert failures(plain, expect=["*", "decoder"]) == {"empty-selection": []}


def test_an_exemption_lifts_its_finding_and_goes_stale():
    assert failures(frozen_norm, exempt={"averaged": "running_*"}) == {}
    assert failures(head_replaced_after_the_optimizer, exempt={"ignored": "2"}) == {}
    assert failures(plain, exempt={"unreachable": "0"}) == {"stale-exemption": FIRST}
    with pytest.raises(gradzoo.Error, match="expected one of averaged.*found `frozen`"):
        gradzoo.watch(exempt={"frozen": "0"})


def attention_under_autocast():
    model = nn.ModuleDict({name: nn.Linear(8, 8) for name in ["query", "key", "value"]})

    def loss(model):
        x = torch.randn(4, 6, 8)
        with torch.autocast("cpu", torch.bfloat16):
            y = F.scaled_dot_product_attention(*(layer(x) for layer in model.values()))
        return F.mse_loss(y.float(), x.sin())

    train(model, adam(model.parameters()), loss=loss)


def test_what_is_declared_inert_is_judged_under_autocast():
    assert failures(attention_under_autocast, exempt={"inert": "key.bias"}) == {}
    assert failures(attention_under_autocast, exempt={"inert": "value.bias"}) == {"stale-exemption": ["value.bias"]}


def test_no_training_is_no_pass():
    with gradzoo.watch() as run:
        loss_of(network())
    with pytest.raises(AssertionError, match="nothing was shown to train"):
        run.assert_passed()


def test_sharded_parameters_are_not_checked():
    with gradzoo.watch() as run:
        model = network()
        for parameter in model[0].parameters():
            parameter.ds_id = 0
        train(model, adam(model.parameters()))
    assert "2 of 2 tensors updated" in str(run) and "not checked: the tensors that are sharded" in str(run)


def test_an_error_of_its_own_does_not_stop_the_script(monkeypatch, capsys):
    monkeypatch.setattr("gradzoo._measure.pick", lambda *_: 1 / 0)
    with gradzoo.watch() as run:
        plain()
    assert not run.passed and "the watcher failed: ZeroDivisionError" in str(run)
    assert capsys.readouterr().err.count("the script goes on") == 1


def test_it_lets_go_of_a_model_and_of_pytorch():
    backward = torch.autograd.backward
    with gradzoo.watch() as run:
        model = network()
        train(model, adam(model.parameters()))
        weight = weakref.ref(model[0].weight)
        del model
        assert weight() is None
    run.assert_passed()
    assert torch.autograd.backward is backward


def test_the_fixture_keeps_a_snapshot(pytester, monkeypatch):
    test = """
import pytest, torch

@pytest.mark.gradzoo(expect="weight")
def test_it(gradzoo_watch):
    layer = torch.nn.Linear(4, 4, bias=False)
    optimizer = torch.optim.SGD(layer.parameters())
    for _ in range(5):
        optimizer.zero_grad()
        layer(torch.randn(4)).sum().backward()
        optimizer.step()
    gradzoo_watch.assert_coverage("coverage.txt")
"""
    pytester.makepyfile(test)
    pytester.runpytest().assert_outcomes(failed=1)
    with monkeypatch.context() as patch:
        patch.setenv("GRADZOO_UPDATE", "1")
        pytester.runpytest().assert_outcomes(passed=1)
    assert "weight" in (pytester.path / "coverage.txt").read_text()
    pytester.runpytest().assert_outcomes(passed=1)

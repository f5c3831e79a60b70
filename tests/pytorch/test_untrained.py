"""Parameters that an optimizer does not train: another optimizer's, and frozen ones."""

import pytest
import torch
from torch.optim import SGD, Adam

from pytorch.recipes import Recipe, assert_matches, assert_same_bits, network, regression, zeros


def halves(model):
    return SGD(model[0].parameters(), lr=0.1, momentum=0.5), Adam(model[2].parameters(), lr=0.01)


def step_five_to_one(model, often, seldom, steps):
    for step in steps:
        model.zero_grad()
        regression(model, 0, step)
        often.step()
        if step % 5 == 4:
            seldom.step()


@pytest.mark.parametrize("transport", ["auto", "grpc"])
def test_two_optimizers_over_one_module_match_torch(transport, wrap, job):
    def join(model, half, **keywords):
        name = f"{job}-{half}"
        return wrap(model, halves(model)[half], job=name, transport=transport, **keywords)

    model, plain = Recipe(network).make_model(), Recipe(network).make_model()
    often, seldom = join(model, 0), join(model, 1)
    step_five_to_one(model, often, seldom, range(7))
    often.push_weights()
    seldom.push_weights()
    step_five_to_one(model, often, seldom, range(7, 12))
    often.close()
    often = join(model, 0, resume=True)
    step_five_to_one(model, often, seldom, range(12, 16))
    often.close()
    seldom.close()

    model = network()
    seldom = join(model, 1, resume=True)
    step_five_to_one(model, join(model, 0, resume=True), seldom, range(16, 20))
    step_five_to_one(plain, *halves(plain), range(20))
    assert_matches(model.state_dict(), plain.state_dict())


def test_an_optimizer_takes_over_a_parameter_with_its_present_value(wrap, job):
    model = zeros((), ())
    first = wrap(model, SGD([model[0]], lr=1.0))
    second = wrap(model, SGD([model[1]], lr=1.0), job=f"{job}-second")
    model[0].grad = torch.ones(())
    first.step()
    second.add_param_group({"params": [model[0]]})
    second.step()
    assert model[0] == -2.0


def edit_while_frozen(wrap):
    model = zeros((3,), (3,))
    model[1].requires_grad_(False)
    optimizer = wrap(model)
    model[1].add_(5.0)
    optimizer.step()
    return model, optimizer


def test_an_edited_frozen_parameter_is_resumed(wrap):
    edit_while_frozen(wrap)[1].close()
    model = zeros((3,), (3,))
    model[1].requires_grad_(False)
    wrap(model, resume=True)
    assert_same_bits(model[1], torch.full((3,), 5.0))


def test_an_edited_parameter_thaws_with_its_present_value(wrap):
    model, optimizer = edit_while_frozen(wrap)
    model[1].add_(5.0).requires_grad_(True).grad = torch.ones(3)
    optimizer.step()
    assert model[1].tolist() == [9.0] * 3

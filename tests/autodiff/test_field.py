"""What cct-nn's DifferentiableField and BasicOps promise."""

import numpy as np
import pytest

from distnn.autodiff import DifferentiableField, GradientPort, add, constant, divide, multiply, parameter, pow, subtract


def test_a_polynomial_in_both_modes():
    w, x = parameter([1, 2]), constant([3.0, 4.0])
    y = w * x + pow(w, 2)
    assert y.forward.tolist() == [4, 12]
    assert y.total_derivative().tolist() == [5, 8]
    assert w.backward is None
    y.activate_sgd(np.ones(2))
    assert w.backward.tolist() == [5, 8]
    assert x.backward is None and x.gradient_binding is None


def test_a_quotient_in_both_modes():
    a, b = parameter(2), parameter(4)
    y = a / b
    y.activate_sgd()
    assert (y.forward, a.backward, b.backward, y.total_derivative()) == (0.5, 0.25, -0.125, 0.125)


def test_identical_contributions_add_up():
    w = parameter(3)
    y = w + w
    y.activate_sgd()
    assert w.backward == y.total_derivative() == 2
    assert set(w.gradient_binding.sources) == {(y, "left"), (y, "right")}


@pytest.mark.parametrize(("op", "expected"), [(add, 8), (subtract, 4), (multiply, 12), (divide, 3)])
def test_basic_ops_name_their_ports(op, expected):
    a, b = parameter([6]), constant([2.0])
    assert {name: port.field for name, port in op(a, b).inputs.items()} == {"left": a, "right": b}
    assert {name: port.field for name, port in op(a, 2.0).inputs.items()} == {"input": a}
    assert op(a, b).item() == op(a, 2.0).item() == op(6.0, b).item() == expected


def test_a_port_holds_both_linear_maps():
    port = (parameter([1, 2]) * constant([3.0, 4.0])).inputs["left"]
    assert port.jacobian(np.float32([1, 2])).tolist() == port.jacobian_adjoint(np.float32([1, 2])).tolist() == [3, 8]


def test_dividing_by_zero():
    with pytest.raises(ValueError, match="constant 0"):
        parameter(1) / 0.0
    assert (parameter(1) / constant(0.0)).item() == np.inf


def test_powers():
    x = parameter([-2, 4])
    assert list(pow(x, 3).inputs) == ["input"]
    assert pow(x, 3).forward.tolist() == [-8, 64]
    assert pow(x, -1).total_derivative().tolist() == [-1 / 4, -1 / 16]
    np.testing.assert_array_equal(pow(x, 0.5).forward, [np.nan, 2])
    with pytest.raises(ValueError, match="must not be 0"):
        pow(x, 0)


def test_a_leaf_by_default():
    x = constant(np.zeros((5, 2)))
    assert (x.batch_size, x.inputs, x.gradient_consumer, x.backward, x.gradient_binding) == (5, {}, False, None, None)
    np.testing.assert_array_equal(x.total_derivative(), np.zeros((5, 2)))
    assert parameter([7, 7]).total_derivative().tolist() == [1, 1]


def test_only_fields_between_the_root_and_a_consumer_are_bound():
    w, data = parameter(2), constant(3.0) + 1
    product = w * data
    root = product + 1
    root.activate_sgd()
    assert w.gradient_binding == (root, "leaf", ((product, "left"),))
    assert product.gradient_binding == (root, "sender", ((root, "input"),))
    assert root.gradient_binding == (root, "sender", ())
    assert (root.backward, product.backward, w.backward, data.backward, data.gradient_binding) == (1, 1, 4, None, None)


@pytest.mark.parametrize("invoke", [True, False])
def test_callbacks_fire_once_after_their_users(invoke):
    w = parameter(3)
    square = w * w
    root = square + square * w
    calls = []
    for name, field in {"w": w, "square": square, "root": root}.items():
        field.backward_callback = lambda gradient, name=name: calls.append((name, float(gradient)))
    root.activate_sgd(invoke_callbacks=invoke)
    assert calls == ([("root", 1), ("square", 4), ("w", 33)] if invoke else [])
    assert w.backward == 33


def test_all_gradients_are_known_before_a_callback_changes_a_weight():
    a, b = parameter([2]), parameter([5])
    for w in (a, b):
        w.backward_callback = lambda gradient, w=w: np.subtract(w.forward, gradient, out=w.forward)
    ((a * b) * a).activate_sgd([1.0])
    assert (a.item(), b.item()) == (2 - 20, 5 - 4)


def test_activation_changes_no_weight_and_needs_no_consumer():
    w, y = parameter(2), constant(1.0) * 2
    (w * w).activate_sgd()
    y.activate_sgd()
    assert (w.item(), y.backward, y.gradient_binding) == (2, None, None)


def test_misused_activations_are_errors():
    shared = parameter([1, 2]) * 2
    with pytest.raises(ValueError, match="must match"):
        shared.activate_sgd()
    root = shared.sum()
    root.activate_sgd()
    with pytest.raises(ValueError, match="activated"):
        root.activate_sgd()
    with pytest.raises(ValueError, match="another root"):
        shared.mean().activate_sgd()
    consumer = DifferentiableField(np.array(1.0), input=GradientPort(parameter(1), np.copy, np.copy))
    consumer.gradient_consumer = True
    with pytest.raises(ValueError, match="may not have inputs"):
        consumer.activate_sgd()


def test_a_scalars_total_derivative_is_cached_and_sums_all_gradients():
    rng = np.random.default_rng(0)
    w, b = parameter(rng.standard_normal((3, 2))), parameter(rng.standard_normal(2))
    loss = ((rng.standard_normal((4, 3)) @ w + b).tanh() ** 2).mean()
    loss.activate_sgd()
    assert loss.total_derivative() is loss.total_derivative()
    assert loss.total_derivative() == pytest.approx(w.backward.sum() + b.backward.sum(), rel=1e-5)

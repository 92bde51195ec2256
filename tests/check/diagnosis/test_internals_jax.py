"""Each private JAX API that the diagnosis uses exists, and the verdict does not need it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from benchmarks import wrong_rules
from jaxnn import check_vjp
from jaxnn.check.diagnosis import jax_internals

X = np.linspace(0.2, 1.3, 4)
UPGRADE_FLAGS = ["jax_custom_vjp3", "jax_custom_jvp3", "jax_remat3"]


@pytest.fixture
def enable_flags():
    """A function that turns on JAX configuration flags until the end of the test."""
    previous = {}

    def enable_names(names):
        for name in names:
            if name not in jax.config.values:
                pytest.skip(f"this version of JAX has no flag {name}")
            previous[name] = jax.config.values[name]
            jax.config.update(name, True)

    yield enable_names
    for name, value in previous.items():
        jax.config.update(name, value)


@pytest.mark.parametrize("flags", [[], UPGRADE_FLAGS], ids=["default", "upgrade flags"])
@pytest.mark.parametrize("make_rule", [wrong_rules.make_custom_vjp, wrong_rules.make_custom_jvp])
def test_rule_is_named_and_located_inside_a_checkpoint(make_rule, flags, enable_flags):
    enable_flags(flags)
    rule = make_rule("planted", wrong_rules.BUGS["0.1%"])
    report = check_vjp(jax.checkpoint(lambda x: rule(x, 2 * x)), X)
    assert report.source == "planted"
    assert report.location.startswith(wrong_rules.__file__)
    assert "in its gradient of w" in report.cause
    assert f"is called at {__file__}" in report.cause


def test_scan3_gets_a_report(enable_flags):
    enable_flags(["jax_scan3"])
    rule = wrong_rules.make_custom_vjp("planted", wrong_rules.BUGS["sign"])
    assert check_vjp(lambda x: jax.lax.scan(lambda h, a: (h, rule(a, a)), 0.0, x)[1], X).failures


def test_verdict_stands_when_the_diagnosis_raises(monkeypatch):
    monkeypatch.delattr(jax_internals, "get_rule_info")
    report = check_vjp(lambda x: x * jax.lax.stop_gradient(x), X)
    assert (report.failures[0].problem, report.cause) == ("a constant factor of 0.5", None)
    assert "The search for the cause stopped with AttributeError" in str(report)


def test_rule_is_found_in_a_batched_while_loop():
    rule = wrong_rules.make_custom_jvp("planted", wrong_rules.BUGS["sign"])

    def repeat_rule(x, count):
        def take_step(carry):
            return carry[0] + 1, rule(carry[1], x)

        return jax.lax.while_loop(lambda carry: carry[0] < count, take_step, (0, x))[1]

    assert check_vjp(jax.vmap(repeat_rule), X, np.array([2, 0, 1, 0])).source == "planted"


def test_special_case_at_one_value_is_not_described_as_a_kink():
    report = check_vjp(lambda x: jnp.where(x == 1, 1, x * x), np.arange(3.0))
    assert "wrong only at this exact value" in report.failures[0].problem

"""A learner's settings in Python: their defaults, and what a later change does."""

import inspect

import pytest
import torch
from pyro.infer import RenyiELBO, Trace_ELBO
from pyro.infer.autoguide import AutoDiagonalNormal
from pyro.optim import Adam

import pyro_vcl as vcl
from pyro_vcl.config.recipes import explain
from pyro_vcl.config.run import RunConfig
from pyro_vcl.config.sections import CONDITIONS
from pyro_vcl.core.schedule import LEARNING_RATES
from pyro_vcl.errors import InputError
from pyro_vcl.experiments.setup import checked_learner

LIVE = ("progress", "callback")


@pytest.mark.parametrize("guide", CONDITIONS["guide"])
@pytest.mark.parametrize("given", [{}, {"epochs": 7}, {"objective": "kl"}, {"variances": "adam"}])
def test_python_has_the_command_lines_defaults(guide, given, digits):
    config = explain([{"guide": guide, "width": 2} | given], RunConfig).config
    theirs = checked_learner(config, digits, "cpu")
    ours = vcl.VCL(vcl.mlp(64, 2), guide=guide, schedule=vcl.Schedule(**given))
    for name in ("schedule", "refinement", "init_epochs"):
        assert getattr(ours, name) == getattr(theirs, name)


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ({}, "natural"),
        ({"loss": Trace_ELBO(num_particles=2)}, "natural"),
        ({"guide": lambda model: vcl.AutoMeanField(model)}, "natural"),
        ({"guide": "tempered"}, "natural"),
        ({"guide": "kronecker"}, "adam"),
        ({"guide": "full"}, "separate"),
        ({"guide": lambda model: AutoDiagonalNormal(model)}, "separate"),
        ({"loss": RenyiELBO()}, "adam"),
        ({"optim": Adam({"lr": 0.01})}, "adam"),
    ],
)
def test_a_learners_schedule_says_what_ran(arguments, expected):
    schedule = vcl.Schedule(epochs=2, variances="natural")
    learner = vcl.VCL(vcl.mlp(2), schedule=schedule, **arguments).observe(torch.eye(2), [0, 1])
    assert learner.schedule.variances == learner.history[0].variances == expected
    learner.guide, learner.loss, learner.optim = "normal", None, None
    assert learner.schedule.variances == "natural"  # what the user said is still there


def test_what_was_left_out_follows_the_guide_and_what_was_said_stays():
    learner = vcl.VCL(vcl.mlp(2), schedule=vcl.Schedule(epochs=2, start="posterior"))
    first = learner.schedule, learner.refinement, learner.init_epochs
    assert (learner.schedule.variances, learner.schedule.lr) == ("natural", 5e-3)
    learner.guide = "delta"
    assert (learner.schedule.variances, learner.schedule.lr) == ("adam", 2e-3)
    assert (learner.schedule.start, learner.refinement.lr, learner.init_epochs) == (
        "posterior",
        1e-3,
        3,
    )
    learner.guide = "normal"
    assert (learner.schedule, learner.refinement, learner.init_epochs) == first


def test_a_saved_learner_keeps_its_settings_when_the_defaults_move(monkeypatch):
    learner = vcl.VCL(vcl.mlp(2))
    learner.save("learner")
    monkeypatch.setitem(LEARNING_RATES, "natural", 0.3)
    assert vcl.VCL(vcl.mlp(2)).schedule.lr == 0.3
    assert vcl.VCL.load("learner").schedule == learner.schedule


@pytest.mark.parametrize(
    "build", [lambda: vcl.VCL(vcl.mlp(2)), lambda: vcl.Continual(print), vcl.Model]
)
def test_assigning_any_argument_takes_effect_or_raises(build):
    learner, refused = build(), []
    for name in inspect.signature(type(learner)).parameters:
        try:
            setattr(learner, name, getattr(learner, name, 1))
        except (InputError, AttributeError) as error:
            refused.append(name)
            assert name in str(error)
        else:  # a property, or one of the two attributes that `Continual` reads in each fit
            assert isinstance(getattr(type(learner), name), property) or name in LIVE
    assert "device" in refused

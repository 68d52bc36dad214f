import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from torch.distributions import MultivariateNormal

import pyro_vcl as vcl
from pyro_vcl.core.bases import Bases
from pyro_vcl.networks.model.architecture import Architecture
from pyro_vcl.networks.model.trunk import Trunk

COMMAND = [sys.executable, "-m", "pyro_vcl_cli"]
TINY = "--width 8 --epochs 3 --init-epochs 1 --refine-epochs 2 --draws 3 --device cpu"


def quick_learner(network=None, epochs=3, **arguments):
    arguments.setdefault("schedule", vcl.Schedule(epochs=epochs, batch_size=128, lr=1e-2))
    arguments.setdefault("refinement", vcl.Schedule(epochs=2))
    arguments.setdefault("init_epochs", 1)
    return vcl.VCL(vcl.mlp(64, 6) if network is None else network, **arguments)


def architecture(network, inputs, heads, prior="normal", device="cpu"):
    device = torch.device(device)
    blank = Architecture(Trunk.of(network, device), (), prior, vcl.Categorical(), device)
    return blank.probed(torch.zeros(2, inputs)).with_heads(heads)


def fixed_tensors(learner):
    return learner._state.architecture.trunk.fixed_tensors()


def watched(guide, models):
    """`guide`, which also adds the model of each fit to the list `models`."""

    def factory(model):
        models.append(model)
        return guide(model)

    return factory


def teach(learner, tasks):
    for task in tasks:
        learner.observe(*task.train, task.head)
    return learner


def snapshot(posterior):
    return {site: (posterior.mean(site), posterior.stddev(site)) for site in posterior}


def assert_same(first, second):
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def start(*arguments, **options):
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True} | options
    return subprocess.Popen([*COMMAND, *" ".join(map(str, arguments)).split()], **options)


def compile_latex(path):
    """Run plain pdflatex, and return its log. With no TeX, the rest of the test is skipped."""
    if not shutil.which("pdflatex"):
        pytest.skip("install pdflatex, such as Debian's texlive-latex-base, to compile a report")
    command = ["pdflatex", "-interaction=nonstopmode", "-halt-on-error", "-no-shell-escape", path]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    assert done.returncode == 0, done.stdout[-2000:]
    assert Path(Path(path).with_suffix(".pdf").name).read_bytes().startswith(b"%PDF")
    return Path(Path(path).with_suffix(".log").name).read_text(errors="replace")


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "waited too long"
        time.sleep(0.005)
    return value


def random_bases(shape):
    return Bases(*(torch.linalg.qr(torch.randn(size, size)).Q for size in shape))


def random_posterior(network):
    """Each layer has two bases."""
    sites = network.sites(network.heads)
    scales = {name: 0.2 + torch.rand(site.shape) for name, site in sites.items()}
    factors = [vcl.Diagonal(name, torch.randn_like(s), s) for name, s in scales.items()]
    bases = {name: random_bases(site.shape) for name, site in sites.items() if site.is_weight}
    inputs, outputs = ({name: pair[side] for name, pair in bases.items()} for side in (0, 1))
    return vcl.Posterior(factors, inputs, output_bases=outputs)


def dense_gaussian(mean, scales, bases):
    """Over a matrix's entries, row by row."""
    sides = (torch.eye(n) if b is None else b for b, n in zip(bases, mean.shape, strict=True))
    basis = torch.kron(*(side.contiguous() for side in sides))
    covariance = basis * scales.flatten() ** 2 @ basis.T
    return MultivariateNormal(mean.flatten(), (covariance + covariance.T) / 2)


def as_dense(posterior, site):
    return dense_gaussian(posterior.mean(site), posterior[site].scale, posterior.bases_of(site))

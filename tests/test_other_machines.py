"""Consoles, GPUs, containers and clusters that this machine can only imitate."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from helpers import COMMAND, start, wait_until

import pyro_vcl as vcl
from pyro_vcl import devices, machine
from pyro_vcl.experiments import cluster, processes
from pyro_vcl.predictions import ClassPrediction


def test_output_in_a_windows_code_page():
    Path("data.csv").write_text("x,label\n1,猫\n2,狗\n", "utf-8")
    environment = os.environ | {"PYTHONIOENCODING": "cp1252"}
    for command, shown in (("train --help", b"\\u03bb"), ("learn model data.csv", b"\\u732b")):
        done = subprocess.run([*COMMAND, *command.split()], env=environment, capture_output=True)
        assert done.returncode == 0 and shown in done.stdout, done.stderr


@pytest.fixture
def gpus(monkeypatch):
    """Pretend to have GPUs, each of which works or does not."""

    def install(*works):
        def ones(size, device):
            if not works[int(device[-1])]:
                raise RuntimeError("CUDA error: no kernel image is available\nMore advice.")
            return torch.zeros(size)

        monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
        monkeypatch.setattr(torch.cuda, "is_initialized", lambda: False)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: len(works))
        monkeypatch.setattr(torch, "ones", ones)
        devices._failure.cache_clear()

    yield install
    devices._failure.cache_clear()


def test_auto_passes_over_a_gpu_that_cannot_run_a_kernel(gpus):
    gpus(False)
    with pytest.warns(UserWarning, match=r"no kernel image is available\)\. Using the CPU"):
        assert devices.resolve_device("auto") == torch.device("cpu")
    gpus(False, True)
    assert devices.resolve_device("auto") == torch.device("cuda:1")
    with pytest.raises(vcl.InputError, match="cannot run this build of torch"):
        devices.resolve_device("cuda:0")


def test_runs_on_one_host_share_out_its_gpus(gpus, monkeypatch, tmp_path):
    gpus(True, True)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    with ExitStack() as stack:
        taken = [stack.enter_context(cluster.share_of_host("auto")) for _ in range(3)]
    with cluster.share_of_host("cuda") as again:
        assert (taken, again) == (["cuda:0", "cuda:1", "cuda:0"], "cuda:0")


def test_entropy_needs_no_special_function(monkeypatch):
    probs = torch.tensor([[0.0, 1.0], [0.3, 0.7]])
    expected = torch.special.entr(probs).sum(1)
    monkeypatch.delattr(torch.special, "entr")
    torch.testing.assert_close(ClassPrediction.average([probs, probs]).entropy, expected)


@pytest.mark.parametrize(
    ("membership", "limits", "slurm"),
    [
        ("0::/job/step", {"job/memory.max": 2**31, "job/step/memory.max": "max"}, "0"),
        ("0::/", {"memory.max": 2**31}, ""),
        ("4:cpu:/other\n3:memory:/gone", {"memory/memory.limit_in_bytes": 2**31}, ""),
        ("", {}, "2048"),
    ],
)
def test_a_sweep_follows_the_memory_limit_of_its_container_or_job(
    monkeypatch, membership, limits, slurm
):
    for name, value in (limits | {"membership": membership}).items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(str(value))
    monkeypatch.setattr(machine, "CGROUPS", Path())
    monkeypatch.setattr(machine, "MEMBERSHIP", Path("membership"))
    monkeypatch.setenv("SLURM_MEM_PER_NODE", slurm)
    assert machine.usable_memory() == 2**31
    assert processes.default_jobs(3, ["cpu"]) == 2


def test_local_jobs_share_out_the_cores_and_the_gpus(gpus, monkeypatch):
    def pool(*_, **__):
        threads = ThreadPoolExecutor(1)
        return SimpleNamespace(submit=threads.submit, shutdown=lambda **_: threads.shutdown())

    gpus(True, False, True)
    monkeypatch.setattr(processes, "ProcessPoolExecutor", pool)
    monkeypatch.setattr(processes, "_attempt", lambda run, root, device, data, n: (device, n))
    monkeypatch.setattr(processes, "cpu_count", lambda: 8)
    monkeypatch.setattr(processes, "usable_memory", lambda: 4 * processes.BYTES_FOR_A_JOB)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 64)

    def shares(jobs, device):
        return {share for _, share in processes.outcomes(range(9), Path(), jobs, device, None)}

    assert shares(None, "auto") == {("cuda:0", 4), ("cuda:2", 4)}
    assert shares(3, "cuda:2") == {("cuda:2", 2)}
    assert shares(None, "cpu") == {("cpu", 2)}  # the memory holds four jobs
    assert shares(1, "cpu") == {("cpu", 8)}


@pytest.mark.parametrize(
    ("found", "message"), [("0.0.0", "has pyro-vcl 0.0.0"), (ImportError(), "has no pyro-vcl")]
)
def test_a_worker_with_another_version_is_named(found, message):
    client = SimpleNamespace(
        run_on_scheduler=lambda function, name: function(name),
        run=lambda *_, **__: {"tcp://worker": found},
    )
    with pytest.raises(vcl.VCLError, match=f"tcp://worker {message}"):
        cluster._check_cluster(client, "tcp://scheduler")


def test_losing_the_scheduler_gives_one_message():
    distributed = pytest.importorskip("distributed")
    Path("study.toml").write_text("[grid]\nseed = [0, 1, 2]")
    flags = "--host 127.0.0.1 --port 0 --no-dashboard --dashboard-address 127.0.0.1:0"
    command = [sys.executable, "-m", "distributed.cli.dask_scheduler", *flags.split()]
    with subprocess.Popen(
        [*command, "--scheduler-file", "at.json"], stderr=subprocess.DEVNULL
    ) as scheduler:
        try:
            wait_until(Path("at.json").exists)
            with distributed.Client(scheduler_file="at.json") as client:
                address = client.scheduler.address
                sweep = start("sweep study.toml --out out --scheduler", address)
                count = lambda dask_scheduler: len(dask_scheduler.tasks)  # noqa: E731
                wait_until(lambda: client.run_on_scheduler(count) > 3)
        finally:
            scheduler.kill()
    errors = sweep.communicate(timeout=40)[1]
    assert sweep.returncode == 1 and "Traceback" not in errors and "FAILED" not in errors, errors
    assert errors.count("Lost the Dask scheduler") == 1

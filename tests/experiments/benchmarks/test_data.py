import gzip
import hashlib
import io
import socket
import struct
import tarfile
import threading
import time
from collections import Counter
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image

import pyro_vcl as vcl
from pyro_vcl.experiments.benchmarks import readers
from pyro_vcl.experiments.benchmarks.download import Remote

PIXELS = np.random.default_rng(0).integers(256, size=(120, 28, 28), dtype=np.uint8)
LABELS = np.arange(120, dtype=np.uint8) % 10


def idx(array):
    return struct.pack(f">{array.ndim + 1}I", 0x800 + array.ndim, *array.shape) + array.tobytes()


PLAIN = {name: idx(PIXELS if "images" in name else LABELS) for name in readers.IDX_FILES}
PACKED = {f"{name}.gz": gzip.compress(content, mtime=0) for name, content in PLAIN.items()}
RAW = Path("data/MNIST/raw")


def write(files):
    RAW.mkdir(parents=True)
    for name, content in files.items():
        (RAW / name).write_bytes(content)


@pytest.mark.parametrize("files", [PLAIN, PACKED])
def test_torchvisions_layout_is_read_and_never_written_to(files, monkeypatch):
    write(files)
    monkeypatch.setenv("PYRO_VCL_DATA", "data")
    first, second = vcl.benchmark("split-mnist", order="7/2, 0/9/4")
    assert (first.name, first.classes, second.classes) == ("7/2", 2, 3)
    x, y = first.train
    assert x.dtype == torch.uint8 and x[0].tolist() == PIXELS[2].ravel().tolist()
    assert y[:4].tolist() == [1, 0, 1, 0]
    assert sorted(path.name for path in RAW.iterdir()) == sorted(files)


def test_one_head_numbers_classes_across_tasks():
    tasks = vcl.benchmark(order="5,3/1", heads="single")
    assert [(t.head, t.classes, t.train[1].unique().tolist()) for t in tasks] == [
        ("shared", 3, [0]),
        ("shared", 3, [1, 2]),
    ]


def test_permuted_tasks_share_pixels_and_shuffle_train_and_test_alike():
    write(PACKED)
    tasks = vcl.benchmark("permuted-mnist", data_dir="data")
    assert len(tasks) == 10 and {task.head for task in tasks} == {"shared"}
    assert tasks[0]._train[0] is tasks[9]._train[0]
    assert torch.equal(tasks[3].train[0], tasks[3].test[0])  # the two files are the same here
    assert not torch.equal(tasks[3].train[0], tasks[4].train[0])
    assert tasks[3].train[0][0].sort().values.tolist() == sorted(PIXELS[0].ravel())


def test_validation_divides_the_training_rows_and_leaves_the_test_rows_out(digits):
    def rows(*parts):
        return sorted(row for x, _ in parts for row in x.tolist())

    tuning = vcl.benchmark(validation=True)[0]
    assert rows(tuning.train, tuning.test) == rows(digits[0].train)
    assert len(tuning.test[1]) == 47


@pytest.mark.parametrize("files", [PLAIN, PACKED])
@pytest.mark.parametrize("length", [0, 6, 500])
def test_a_truncated_file_is_named(files, length):
    name = next(iter(files))
    write(files | {name: files[name][:length]})
    with pytest.raises(vcl.InputError, match=f"{name} is cut off"):
        vcl.benchmark("split-mnist", data_dir="data")


def test_notmnist_skips_and_counts_unreadable_images_packed_or_not():
    files = {"A/empty.png": b"", "B/text.png": b"not an image"}
    for number, pixels in enumerate(PIXELS):
        Image.fromarray(pixels).save(png := io.BytesIO(), "PNG")
        files[f"{'AB'[number % 2]}/{number}.png"] = png.getvalue()
    for name, content in files.items():
        path = Path("plain/notMNIST/notMNIST_small", name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
    archive = Path("packed/notMNIST/notMNIST_small.tar.gz")
    archive.parent.mkdir(parents=True)
    with tarfile.open(archive, "w:gz") as tar:
        tar.add("plain/notMNIST/notMNIST_small", "notMNIST_small")

    tasks = []
    for folder in ("plain", "packed"):
        with pytest.warns(UserWarning, match="Skipped 2 unreadable"):
            tasks += vcl.benchmark("split-notmnist", order="a/b", data_dir=folder)
    torch.testing.assert_close(tasks[0].train, tasks[1].train)
    tested = [p for p in PIXELS if int(hashlib.md5(p.tobytes()).hexdigest(), 16) % 10 == 0]
    assert sorted(tasks[0].test[0].tolist()) == sorted(p.ravel().tolist() for p in tested)
    assert len(tasks[0]) == 120 - len(tested)
    archive.write_bytes(archive.read_bytes()[:-100])
    with pytest.raises(vcl.InputError, match="cut off"):
        vcl.benchmark("split-notmnist", data_dir="packed")


class Mirror(BaseHTTPRequestHandler):
    def do_GET(self):
        _, behaviour, name = self.path.split("/")
        content = b"<html>Not acceptable</html>" if behaviour == "page" else PACKED[name]
        self.server.requests[self.path] += 1
        if self.server.requests[self.path] > 2 and behaviour.endswith("-twice"):
            behaviour = "good"
        behaviour = behaviour.removesuffix("-twice")
        time.sleep(0.3 * (behaviour == "slow"))
        self.send_response({"missing": 404, "busy": 503}.get(behaviour, 200))
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content[:20] if behaviour == "cut" else content)

    def log_message(self, *_):
        pass


@pytest.fixture
def mirrors(monkeypatch):
    """Point the downloader at mirrors on this machine, named by how they behave."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with HTTPServer(("127.0.0.1", 0), Mirror) as server, socket.socket() as dead:
        server.requests = Counter()
        monkeypatch.setattr("pooch.core.time", SimpleNamespace(sleep=lambda seconds: None))
        dead.bind(("127.0.0.1", 0))
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()

        def use(*behaviours):
            ports = [
                dead.getsockname()[1] if b == "dead" else server.server_port for b in behaviours
            ]
            roots = [f"http://127.0.0.1:{p}/{b}/" for p, b in zip(ports, behaviours, strict=True)]
            remotes = [
                Remote(name, [root + name for root in roots], hashlib.md5(content).hexdigest())
                for name, content in PACKED.items()
            ]
            monkeypatch.setattr(readers, "idx_remotes", lambda family: remotes)
            return server.requests

        yield use
        server.shutdown()


@pytest.mark.parametrize("first", ["dead", "page", "cut", "missing"])
def test_a_download_moves_on_from_a_bad_mirror(mirrors, first):
    mirrors(first, "good")
    progress = {}
    vcl.benchmark("split-mnist", data_dir="data", on_download=lambda n, *b: progress.update({n: b}))
    assert {path.name: path.read_bytes() for path in RAW.iterdir()} == PACKED
    assert {path.stat().st_mode & 0o777 for path in RAW.iterdir()} == {RAW.stat().st_mode & 0o666}
    assert progress == {name: (len(content),) * 2 for name, content in PACKED.items()}


@pytest.mark.parametrize(("only", "tries"), [("busy-twice", 3), ("cut-twice", 3), ("slow", 1)])
def test_a_download_waits_and_tries_again(mirrors, monkeypatch, only, tries):
    monkeypatch.setattr("pyro_vcl.experiments.benchmarks.download.CONNECT_SECONDS", 0.1)
    requests = mirrors("missing", only)
    vcl.benchmark("split-mnist", data_dir="data")
    assert {path.name: path.read_bytes() for path in RAW.iterdir()} == PACKED
    assert list(requests.values()) == [3, tries] * len(PACKED)


@pytest.mark.parametrize(
    ("only", "cause"),
    [("dead", "refused"), ("page", "error page"), ("cut", "cut off"), ("missing", "Not Found")],
)
def test_a_failed_download_leaves_nothing_and_says_what_to_do(mirrors, cli, only, cause):
    mirrors(only)
    message = cli("train --tasks split-mnist --data-dir data", fails=cause).stderr
    assert all(words in message for words in (*PACKED, str(RAW), "split-digits"))
    assert list(RAW.iterdir()) == [] and not Path("runs").exists()


@pytest.mark.parametrize("family", ["MNIST", "FashionMNIST"])
def test_torchvision_has_an_address_and_a_checksum_for_each_file(family):
    remotes = readers.idx_remotes(family)
    assert [remote.name for remote in remotes] == list(PACKED)
    assert all(r.urls[0].endswith("/" + r.name) and len(r.md5) == 32 for r in remotes)

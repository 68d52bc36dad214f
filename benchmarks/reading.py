"""Reading and encoding a CSV file, beside `pandas.read_csv`.

    python benchmarks/reading.py [speed categories limits]

Each measurement has a process of its own. Time is CPU time, which other work disturbs less. Memory
is the peak resident size, less that after the imports and a first small file.
"""

import json
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd

ROUNDS = 7


def write(path: Path, rows: int, digits: int | None = 4) -> Path:
    """Eight numbers, two categories and a label."""
    random = np.random.default_rng(0)
    with path.open("w") as file:
        for at in range(0, rows, size := min(rows, 100_000)):
            frame = pd.DataFrame(random.normal(size=(size, 8))).add_prefix("x")
            frame = frame if digits is None else frame.round(digits)
            frame["shop"] = random.choice([f"shop {n}" for n in range(20)], size)
            frame["colour"] = random.choice(["red", "green", "blue"], size)
            frame["label"] = random.choice(["yes", "no"], size)
            frame.to_csv(file, index=False, header=not at)
    return path


def ours(path: str) -> None:
    """All that `learn` does before the fit: parse, scale, fingerprint, and encode every row."""
    from pyro_vcl.exact.matrix import chunks_of
    from pyro_vcl.own_data.encoders.batches import Reading, read_first
    from pyro_vcl.own_data.model import first_batch

    _, batch = first_batch(*read_first(Path(path), Reading()), Reading(), [], "cpu")
    assert batch.fingerprint.parts and sum(map(len, chunks_of(batch.x))) == len(batch.y)


def learn(path: str) -> None:
    import pyro_vcl as vcl

    vcl.Model().learn(path).save(f"{path}.model")


def peak() -> int:
    """In bytes. A new process inherits its parent's peak, so the parent must stay small."""
    size = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return size if sys.platform == "darwin" else 1024 * size


def in_this_process(reader: str, path: str) -> dict:
    read, error = {"pandas": pd.read_csv, "ours": ours, "learn": learn}[reader], None
    read(str(Path(path).with_name("small.csv")))
    before, began = peak(), time.process_time()
    try:
        read(path)
    except ValueError as refusal:
        error = str(refusal)
    seconds = time.process_time() - began
    return {"seconds": seconds, "extra": peak() - before, "peak": peak(), "error": error}


def measure(reader: str, path: Path) -> dict:
    command = [sys.executable, __file__, "--one", reader, str(path)]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


def speed(folder: Path) -> None:
    for rows, digits in ((300_000, 4), (300_000, None), (3_000_000, 4)):
        path = write(folder / "clean.csv", rows, digits)
        rounds = [(measure("pandas", path), measure("ours", path)) for _ in range(ROUNDS)]
        ratios = sorted(mine["seconds"] / peer["seconds"] for peer, mine in rounds)
        peer, mine = (max(r[side]["extra"] for r in rounds) / rows / 11 for side in (0, 1))
        print(
            f"{rows:,} rows, {digits or 'all'} decimals: {np.median(ratios):.1f}x pandas' time "
            f"({ratios[0]:.1f} to {ratios[-1]:.1f}); {mine:.0f} bytes a cell, pandas {peer:.0f}"
        )


def categories(folder: Path) -> None:
    random = np.random.default_rng(0)
    frame = pd.DataFrame(random.integers(900, size=(100_000, 10))).map("c{}".format)
    frame.add_prefix("x").assign(label=random.integers(2, size=len(frame))).to_csv(
        path := folder / "categories.csv", index=False
    )
    print(
        f"learn on 10 columns of 900 categories: peak {measure('learn', path)['peak'] / 1e9:.1f} GB"
    )


def limits(folder: Path) -> None:
    bodies = {
        "numbers": lambda at: "0.5,1,2,3,4,5,6,7,8,9,a\n" * 100_000,
        "text": lambda at: "".join(
            f"{'x' * 1000}{at}-{n},1,2,3,4,5,6,7,8,9,a\n" for n in range(12_000)
        ),
    }
    for name, body in bodies.items():
        with (path := folder / "large.csv").open("w") as file:
            file.write("a,b,c,d,e,f,g,h,i,j,label\n")
            file.writelines(map(body, range(100)))
        result = measure("ours", path)
        print(f"too many {name}: peak {result['peak'] / 1e9:.1f} GB. {result['error']}")


if __name__ == "__main__":
    if sys.argv[1:2] == ["--one"]:
        print(json.dumps(in_this_process(*sys.argv[2:])))
    else:
        with tempfile.TemporaryDirectory() as scratch:
            write(Path(scratch, "small.csv"), 100)
            for part in sys.argv[1:] or ("speed", "categories", "limits"):
                globals()[part](Path(scratch))

"""Jobs that each run in a process of their own, for their peak memory. Each prints JSON."""

import json
import sys
import tempfile
import time
from collections import Counter

BEGAN = time.perf_counter()


def headline(device: str) -> dict[str, float]:
    """The real command, with the seconds of each phase."""
    from pyro_vcl_cli.main import main
    from timing import synchronise

    from pyro_vcl.experiments import folder, run
    from pyro_vcl.networks import coresets, learner
    from pyro_vcl.networks.methods.svi import SVIMethod

    seconds = Counter({"Imports": time.perf_counter() - BEGAN})

    def timed(function, phase):
        def call(*arguments, **options):
            began = time.perf_counter()
            result = function(*arguments, **options)
            synchronise()
            seconds[phase(*arguments, **options) if callable(phase) else phase] += (
                time.perf_counter() - began
            )
            return result

        return call

    phases = {
        "start": "Maximum-likelihood start",
        "fit": "SVI on the tasks",
        "refine": "Refinement",
    }

    def phase_of(*arguments, on_step=None):
        return phases[(on_step or arguments[-2]).args[0]]

    run.load_tasks = timed(run.load_tasks, "Reading the data")
    coresets.SELECTORS["kcenter"] = timed(coresets.kcenter, "K-center")
    SVIMethod.update = timed(SVIMethod.update, phase_of)
    learner.predict = timed(learner.predict, "Prediction")
    folder.RunFolder.commit = timed(folder.RunFolder.commit, "Saving and plotting")
    with tempfile.TemporaryDirectory() as out:
        flags = f"train --tasks split-mnist --coreset kcenter --size 200 --json --device {device}"
        main([*flags.split(), "--out", out], standalone_mode=False)
    return seconds


def scaling(device: str, tasks: str, rows: str) -> float:
    """Microseconds for each training row of each epoch, with a coreset, scoring at the end."""
    import torch

    import pyro_vcl as vcl

    [whole] = vcl.benchmark("split-mnist", order="0/1/2/3/4/5/6/7/8/9")
    (x, y), (test_x, test_y) = whole.train, whole.test
    train, test = (x[: int(rows)], y[: int(rows)] % 2), (test_x[:500], test_y[:500] % 2)
    permutations = [torch.randperm(784) for _ in range(int(tasks))]
    stream = [vcl.Task(str(n), str(n), 2, train, test, p) for n, p in enumerate(permutations)]
    schedule = vcl.Schedule(epochs=1)
    parts = {"coreset": vcl.Coreset("kcenter", 10), "refinement": schedule, "init_epochs": 0}
    learner = vcl.VCL(vcl.mlp(784, 256, 256), schedule=schedule, device=device, **parts)
    began = time.perf_counter()
    vcl.run_tasks(learner, stream, draws=10, score_each=False)
    return 1e6 * (time.perf_counter() - began) / int(tasks) / int(rows)


def draws(device: str, count: str) -> None:
    import torch

    import pyro_vcl as vcl

    x = torch.randint(256, (10_000, 784), dtype=torch.uint8)
    learner = vcl.VCL(vcl.mlp(784, 256, 256), schedule=vcl.Schedule(epochs=1), device=device)
    learner.observe(x[:10], torch.arange(10)).predict(x, draws=int(count))


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](*sys.argv[2:])))

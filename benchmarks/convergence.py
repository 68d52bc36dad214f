"""What more training does, and whether the default holds on few rows."""

from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from statistics import fmean, stdev

import click
from matplotlib.figure import Figure
from timing import print_table

import pyro_vcl as vcl
from pyro_vcl.plots import COLOURS, MARKERS

SEEDS = range(3)
DRAWN = ("default, one shared layer", "two shared layers", "early-stop")


def spread(values: list[float], digits: int = 2) -> str:
    return f"{fmean(values):,.{digits}f}" + (
        f" ± {stdev(values):,.{digits}f}" if values[1:] else ""
    )


@click.group(help=__doc__)
def main() -> None:
    pass


@main.command()
@click.argument("results", type=click.Path(exists=True))
@click.argument("picture", type=click.Path(path_type=Path))
def curves(results: str, picture: Path) -> None:
    """Print and draw the sweep convergence.toml, whose --out was RESULTS."""
    lines, rows = defaultdict(list), []
    for label, runs in vcl.load_results(results, "convergence").items():
        variant, _ = label.rsplit(", ", 1)
        epochs = round(fmean(fit["epochs"][-1] for fit in runs[0]["history"]))
        accuracy = [100 * run["average_accuracy"] for run in runs]
        first = [-run["history"][0]["elbo"][-1] for run in runs]
        lines[variant].append((epochs, accuracy, first))
        early = sum(bool(run["stopped_early"]) for run in runs)
        cells = (
            spread(accuracy),
            f"{min(accuracy):.2f}",
            spread(first, 0),
            f"{early} of {len(runs)}",
        )
        rows.append([variant, str(epochs), *cells])
    columns = ["Schedule", "Epochs", "Accuracy", "Worst seed", "−ELBO of task 1", "Stopped early"]
    print_table("Split MNIST", columns, rows)

    figure = Figure((9, 3.3), layout="constrained")
    names = "Final average accuracy (%)", "−ELBO of the first task (nats)"
    for column, (panel, name) in enumerate(zip(figure.subplots(1, 2), names, strict=True), 1):
        for variant, colour, marker in zip(DRAWN, COLOURS, MARKERS, strict=False):
            x, seeds = zip(*((point[0], point[column]) for point in lines[variant]), strict=True)
            panel.plot(x, list(map(fmean, seeds)), marker=marker, color=colour, label=variant)
            for epochs, values in zip(x, seeds, strict=True):
                panel.plot([epochs] * len(values), values, ".", color=colour, alpha=0.4)
        panel.set(xlabel="Epochs a task", ylabel=name, xscale="log")
        panel.set_xticks(ticks := [5, 10, 25, 50, 135], ticks)
        panel.spines[["top", "right"]].set_visible(False)
    panel.set_yscale("log")
    figure.legend(*panel.get_legend_handles_labels(), loc="outside upper center", ncols=3)
    figure.savefig(picture, dpi=130)


@main.command()
@click.argument("run", type=click.Path(exists=True, path_type=Path))
def pixels(run: Path) -> None:
    """The first layer's deviations in a RUN on Split MNIST, whose prior's deviation is 1."""
    stddev = vcl.VCL.load(run / "model.safetensors").posterior.stddev("trunk.0.weight")[:-1]
    blank = sum(task.train[0].any(0) for task in vcl.benchmark("split-mnist")) == 0
    print(f"{blank.sum()} blank pixels: {stddev[blank].min():.3f} to {stddev[blank].max():.3f}")
    print(f"Under 0.5: {(stddev < 0.5).float().mean():.1%}. Narrowest: {stddev.min():.3f}")


def first_rows(task: vcl.Task, count: int) -> vcl.Task:
    return replace(task, train=tuple(rows[:count].clone() for rows in task.train))


@main.command()
@click.argument("seeds", type=int, nargs=-1)
def tenth(seeds: tuple[int, ...]) -> None:
    """Split MNIST on a tenth of each task's rows."""
    tasks = [first_rows(task, len(task) // 10) for task in vcl.benchmark("split-mnist")]
    learners = (vcl.VCL(vcl.mlp(784, 256), prior="normal", seed=seed) for seed in seeds or SEEDS)
    results = [vcl.run_tasks(learner, tasks, score_each=False) for learner in learners]
    print(spread([100 * run["average_accuracy"] for run in results]))


@main.command()
def forty() -> None:
    """The Kronecker guide on Split MNIST, with two layers and 40 rows a task."""
    tasks = [first_rows(task, 40) for task in vcl.benchmark("split-mnist")]
    learners = (vcl.VCL(vcl.mlp(784, 256, 256), guide="kronecker", seed=seed) for seed in SEEDS)
    results = [vcl.run_tasks(learner, tasks, score_each=False) for learner in learners]
    for score in ("average_accuracy", "average_calibration_error"):
        print(score, spread([100 * run[score] for run in results]))


@main.command()
@click.argument("seeds", type=int, nargs=-1)
def permutations(seeds: tuple[int, ...]) -> None:
    """Twenty permutations of 5,000 rows: each task's accuracy when it has just been learned."""
    for seed in seeds or SEEDS:
        learner, accuracies = vcl.VCL(vcl.mlp(784, 256), prior="normal", seed=seed), []
        for task in vcl.benchmark("permuted-mnist", permutations=20):
            learner.observe(*first_rows(task, 5000).train)
            x, y = task.test
            accuracies.append(100 * learner.predict(x).score(y)["accuracy"])
        print(f"Seed {seed}: worst {min(accuracies):.1f}, mean {fmean(accuracies):.1f}", flush=True)


@main.command()
def guides() -> None:
    """Each Gaussian guide's default −ELBO on each pair of digits, which is learned alone."""
    rows, names = [], ["normal", "eigen", "diagonal", "low-rank", "full"]
    for task in [*vcl.benchmark("split-digits"), *vcl.benchmark("split-digits", order="3/8")]:
        blank = (vcl.VCL(vcl.mlp(64, 8), guide=name, prior="normal") for name in names)
        learners = [learner.observe(*task.train) for learner in blank]
        # A sampled KL is noisy, so this averages the last records.
        losses = [-fmean(learner.history[0].elbo[-5:]) for learner in learners]
        rows.append([task.name, *(f"{loss:.0f} ({loss / losses[0]:.2f}×)" for loss in losses)])
    print_table("−ELBO in nats, and its ratio to that of normal", ["Digits", *names], rows)


class WithFisher(vcl.Categorical):
    observed_curvature = False


@main.command()
def curvatures() -> None:
    """Natural steps from the observed labels and from the model's Fisher, on validation rows."""
    tasks, rows = vcl.benchmark("split-mnist", validation=True), []
    for guide, widths in [("normal", [256]), ("eigen", [256, 256])]:
        for name, likelihood in [("observed", vcl.Categorical()), ("Fisher", WithFisher())]:
            learner = vcl.VCL(
                vcl.mlp(784, *widths), guide=guide, prior="normal", likelihood=likelihood
            )
            results = vcl.run_tasks(learner, tasks, draws=20, score_each=False)
            accuracy, loss = 100 * results["average_accuracy"], -learner.history[0].elbo[-1]
            rows.append([guide, name, f"{loss:,.0f}", f"{accuracy:.2f}"])
    print_table("Split MNIST", ["Guide", "Curvature", "−ELBO of task 1", "Accuracy"], rows)


if __name__ == "__main__":
    main()

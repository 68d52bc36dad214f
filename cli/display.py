"""Progress bars on stderr, and tables on stdout. Rich is imported late, to keep --help quick."""

import io
import json
import math
import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Self, TextIO

import click

from pyro_vcl.errors import listing
from pyro_vcl.experiments.monitor import Monitor, Results
from pyro_vcl.experiments.results import UNCHECKED, has_unchecked_fits, scenario_in
from pyro_vcl.text import printable

PHASES = {
    "start": "maximum likelihood",
    "fit": "fitting",
    "refine": "refining",
}
ROW_PHASES = {
    "encode": "encoding",
    "score": "scoring",
    "learn": "learning",
    "predict": "predicting",
}
MAX_MATRIX_TASKS = 12


def console(stderr: bool = False) -> Any:
    """A console with markup off, so that a label such as `[bold]` stays text."""
    from rich.console import Console

    return Console(stderr=stderr, markup=False, emoji=False, highlight=False, soft_wrap=True)


class Bars(Monitor):
    """One bar for the whole job, and one for the current fit or download."""

    def __init__(self, hidden: bool = False) -> None:
        from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn

        errors = console(stderr=True)
        self.progress = Progress(
            TextColumn("{task.description}", markup=False),
            BarColumn(),
            TextColumn("{task.percentage:3.0f}%"),
            TimeRemainingColumn(),
            TextColumn("{task.fields[detail]}", markup=False),
            console=errors,
            transient=True,
            refresh_per_second=4,
            speed_estimate_period=600,
            redirect_stdout=False,
            disable=hidden or not errors.is_terminal,
        )
        self.whole = self.progress.add_task("", visible=False, detail="")
        self.part = self.progress.add_task("", visible=False, detail="")
        self.part_name, self.task_number = "", 0

    def __enter__(self) -> Self:
        self.progress.start()
        return self

    def __exit__(self, *_: object) -> None:
        if not self.progress.disable:
            self.progress.stop()

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Take the bars away, while something else writes to the terminal."""
        self.__exit__()
        yield
        self.__enter__()

    def say(self, line: str) -> None:
        self.progress.console.print(printable(line))

    def overall(self, description: str, done: float, total: int) -> None:
        self.progress.update(self.whole, description=printable(description), visible=True)
        self.progress.update(self.whole, completed=done, total=total)

    def _show(self, name: str, done: int, total: int | None, detail: str) -> None:
        if name != self.part_name or done == 1:
            self.part_name = name
            self.progress.reset(self.part, description=f"  {name}", visible=True, detail="")
        self.progress.update(self.part, completed=done, total=total, detail=detail)

    def downloading(self, name: str, received: int, size: int | None) -> None:
        if name != self.part_name and self.progress.disable:
            self.say(f"Downloading {name}")
        self._show(name, received, size, f"{received / 1e6:.1f} MB")

    def starting(self, number: int, count: int, name: str) -> None:
        self.task_number = number
        self.overall(f"Task {number} of {count}: {name}", number - 1, count)

    def step(self, phase: str, done: int, steps: int, loss: float) -> None:
        if phase in PHASES:
            self._show(PHASES[phase], done, steps, f"loss {loss:.3f}")
        elif steps == math.inf:
            self._show(ROW_PHASES[phase], done, None, counted_rows(done))
        else:
            self._show(ROW_PHASES[phase], done, steps, f"{done:,} of {steps:,}")
        if phase == "fit" and self.task_number:
            self.progress.update(self.whole, completed=self.task_number - 1 + done / steps)

    step.counts_rows = True  # type: ignore[attr-defined]

    def finished(self, results: Results) -> None:
        average = results.get("average_accuracy")
        scored = "" if average is None else f": average accuracy {average:.2%}"
        self.say(f"Learned task {self.task_number} ({results['tasks'][-1]}){scored}")


@contextmanager
def csv_output() -> Iterator[TextIO]:
    if isinstance(sys.stdout, io.TextIOWrapper):  # the same bytes under every locale
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace", newline="")
    yield sys.stdout
    sys.stdout.flush()


def print_json(document: Any) -> None:
    click.echo(json.dumps(document))


def print_lines(*lines: str) -> None:
    for line in lines:
        console().print(printable(line))


def print_table(
    title: str, columns: Sequence[str], rows: Iterable[Sequence[object]], text_columns: int = 1
) -> None:
    from rich import box
    from rich.table import Table

    table = Table(box=box.SIMPLE_HEAD)
    for number, column in enumerate(columns):
        is_text = number < text_columns
        table.add_column(printable(column), justify="left" if is_text else "right", overflow="fold")
    for row in rows:
        table.add_row(*map(printable, row))
    output = console()
    if not output.is_terminal:
        output.width = 200  # a file or a pipe has no edge to fold at
    print_lines(title)
    output.print(table, soft_wrap=False)


def print_results(results: Results, as_json: bool) -> None:
    if as_json:
        return print_json(results)
    names, matrix = results["tasks"], results["accuracy"]
    rows = "validation" if results["config"]["validation"] else "test"
    if all(matrix) and 1 < len(names) <= MAX_MATRIX_TASKS:
        percentages = ([f"{100 * accuracy:.1f}" for accuracy in row] for row in matrix)
        # Permuted MNIST's ten names do not fit across a terminal.
        fits = sum(map(len, names)) < 40
        print_table(
            f"Accuracy on each task's {rows} rows, in percent",
            ["After", *(names if fits else map(str, range(1, len(names) + 1)))],
            ([name, *row] for name, row in zip(names, percentages, strict=True)),
        )
    columns = {
        "Task": names,
        "Accuracy": [f"{accuracy:.2%}" for accuracy in results["task_accuracy"]],
        "NLL": [f"{nll:.3f}" for nll in results["nll"]],
        "Calibration error": [f"{error:.2%}" for error in results["calibration_error"]],
    }
    for measure, aurocs in results.get("unseen_auroc", {}).items():
        columns[f"AUROC, {measure.replace('_', ' ')}"] = [f"{auroc:.3f}" for auroc in aurocs]
    scenario = scenario_in(results)
    print_table(
        f"After the last task, {scenario}" if scenario else "After the last task",
        list(columns),
        zip(*columns.values(), strict=True),
    )
    print_lines(f"Average accuracy   {results['average_accuracy']:.2%}")
    if results["forgetting"] is not None:
        print_lines(
            f"Forgetting         {100 * results['forgetting']:.2f} points",
            f"Backward transfer  {100 * results['backward_transfer']:+.2f} points",
        )
    if "forward_transfer" in results:
        print_lines(f"Forward transfer   {100 * results['forward_transfer']:+.2f} points")
    if early := results["stopped_early"]:
        print_lines(f"The fit stopped early, far from convergence, on {listing(early)}.")
    if has_unchecked_fits(results):
        print_lines(UNCHECKED)
    if failed := results["not_learned"]:
        print_lines(f"Not learned: {listing(failed)}.")
    if results["departures"]:
        print_lines(f"Not the exact VCL objective: {', '.join(results['departures'])}.")
    if not results["complete"]:
        print_lines("This run is unfinished. Continue it with train --resume.")


def counted_rows(count: int) -> str:
    return "1 row" if count == 1 else f"{count:,} rows"


def describe_scores(scores: dict[str, Any]) -> str:
    if "accuracy" not in scores:
        return f"RMSE {scores['rmse']:.4g}, {scores['coverage']:.1%} inside the 90% interval"
    words = f"accuracy {scores['accuracy']:.1%}"
    if scores["nll"] is not None:
        words += f", NLL {scores['nll']:.3f}, calibration error {scores['calibration_error']:.1%}"
    if scores["unknown_rows"]:
        words += f" ({scores['unknown_rows']:,} rows of classes not yet learned count as wrong"
        words += ", and have no NLL)"
    return words


def describe_baseline(scores: dict[str, Any]) -> str:
    baseline = scores["baseline"]
    if "rmse" in baseline:
        return f"Always predicting these rows' mean: RMSE {baseline['rmse']:.4g}"
    words = f"Always predicting these rows' majority class: accuracy {baseline['accuracy']:.1%}"
    if baseline["nll"] is not None:
        words += f". Their class shares: NLL {baseline['nll']:.3f}"
    return words


def print_evaluation(scores: dict[str, Any], as_json: bool) -> None:
    if as_json:
        return print_json(scores)
    auc = ""
    if scores.get("auc") is not None:
        auc = f", AUC {scores['auc']:.3f}, average precision {scores['average_precision']:.3f}"
    print_lines(f"{scores['rows']:,} rows: {describe_scores(scores)}{auc}")
    print_lines(describe_baseline(scores))
    if "confusions" not in scores:
        error, bias = scores["mean_absolute_error"], scores["bias"]
        print_lines(f"Mean absolute error {error:.4g}. Bias, as prediction less truth: {bias:+.4g}")
        return
    rows = []
    for name, counts in scores["confusions"].items():
        wrong = Counter({other: count for other, count in counts.items() if other != name})
        mistakes = ", ".join(f"{other} ({count:,})" for other, count in wrong.most_common(3))
        shares = (_percent(scores[kind][name]) for kind in ("precision", "recall"))
        rows.append([name, mistakes, f"{sum(counts.values()):,}", *shares])
    columns = ["Class", "Most often taken for", "Rows", "Precision", "Recall"]
    print_table("", columns, rows, text_columns=2)
    if thresholds := scores.get("thresholds"):
        rows = [
            [
                row["threshold"],
                f"{row['rows']:,}",
                _percent(row["precision"]),
                _percent(row["recall"]),
            ]
            for row in thresholds["table"]
        ]
        title = f"If a row counts as {thresholds['class']!r} from this probability up"
        print_table(title, ["Probability", "Rows", "Precision", "Recall"], rows)


def _percent(share: float | None) -> str:
    return "–" if share is None else f"{share:.1%}"

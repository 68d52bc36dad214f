"""Every guide, method, likelihood and benchmark that has a name.

One entry here makes a new one known to Python, the command line, configs and saved models.
Importing this does not import torch.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from importlib import import_module
from typing import Any, Literal, get_args

from .errors import InputError, unknown

Scenario = Literal["task", "domain", "class"]
"""What a prediction must tell (van de Ven, Tuytelaars and Tolias, 2022): the class, given its task;
the class's place in its task, which is not given; or the class among all."""
SCENARIOS = get_args(Scenario)
NETWORKS = ("mlp", "cnn", "patches")
DEFAULT_HEAD, DEFAULT_PRIOR = "default", "centred"

# The settings that say how a model learns, in the groups that guides and methods declare.
STEPS = frozenset({"epochs", "init_epochs", "batch_size", "lr", "lr_decay", "start", "loss"})
VARIANCES = frozenset({"variances", "start_log_variance", "precision"})
OBJECTIVE = frozenset({"objective", "kl_weight"})
PRIOR = frozenset({"prior", "prior_scale", "centre_prior"})
REFINEMENT = frozenset({"refine_epochs", "refine_lr", "refine_batch_size", "refine_kl_weight"})
SVI_SETTINGS = STEPS | VARIANCES | OBJECTIVE | PRIOR | REFINEMENT | {"draws", "coreset_use"}


@dataclass(frozen=True)
class Entry:
    source: str
    """`module:name`. A module that starts with a dot is in this package."""

    def load(self) -> Any:
        module, _, name = self.source.partition(":")
        return getattr(import_module(module, __package__), name)


@dataclass(frozen=True)
class Guide(Entry):
    """A guide class, or a subclass of `methods.base.Method`.

    Attributes:
        options: Its keyword arguments that are settings of the same name.
        uses: The other settings of learning that have an effect on it.
        defaults: Its own defaults for the optimiser's settings, its `options` and the prior.
        departure: How it differs from the exact VCL objective. It may quote `options`.
        dense_network: A function from the settings and the number of inputs to its network,
            for a model that names no other.
        requires: The settings that it needs at one value, with that value.
        refused_networks: The networks that it cannot train, each with the reason and the remedy.
        labels: Whether it can learn `classes`, `numbers` or both.
        is_mean_field: Whether it is an `AutoNormal`, whose variances can take natural steps.
        is_point: Whether it fits one value for each weight.
        is_from_curvature: Whether a curvature sets its variances, so that it predicts linearised.
        is_offered: Whether `--guide` takes it.
    """

    options: tuple[str, ...] = ()
    uses: frozenset[str] = SVI_SETTINGS
    defaults: Mapping[str, Any] = field(default_factory=dict)
    departure: str = ""
    dense_network: Entry = Entry(".config.build:learned_layers")
    requires: Mapping[str, Any] = field(default_factory=dict)
    refused_networks: Mapping[str, str] = field(default_factory=dict)
    labels: tuple[str, ...] = ("classes", "numbers")
    is_mean_field: bool = False
    is_point: bool = False
    is_from_curvature: bool = False
    is_offered: bool = True


@dataclass(frozen=True)
class Baseline:
    """A method that VCL is compared with. It trains a plain network, and predicts with that alone.

    Attributes:
        guide: The name in `GUIDES` of what fits it.
        uses: The settings of learning that have an effect on it.
        defaults: Its own defaults for those, which were tuned on Split MNIST.
        needs_coreset: Whether it trains on a coreset. The other baselines take none.
    """

    guide: str
    uses: frozenset[str]
    defaults: Mapping[str, Any]
    needs_coreset: bool = False

    @property
    def uses_prior(self) -> bool:
        return "prior" in self.uses

    @property
    def guide_entry(self) -> Guide:
        """Its guide, with this baseline's defaults."""
        return replace(GUIDES[self.guide], defaults={**_AROUND_ZERO, **self.defaults})


@dataclass(frozen=True)
class Likelihood(Entry):
    """A subclass of `Likelihood`.

    Attributes:
        label: What the command line reads from a label column: `classes`, `quantities`, which
            it standardises, or `counts`, which it leaves as they are. With `None`, one column
            is not enough, and `--likelihood` does not take it.
    """

    label: Literal["classes", "quantities", "counts"] | None


@dataclass(frozen=True)
class Benchmark(Entry):
    """A function from a data folder and a download callback to a `Dataset`.

    Attributes:
        order: Each task's classes by default. With `None`, every task has all the classes,
            and its own permutation of the inputs.
        classes: Their names, so that a mistaken order is refused before any download.
        flips: Whether an image's mirror image has the same class.
    """

    order: str | None = "0/1,2/3,4/5,6/7,8/9"
    classes: tuple[str, ...] = tuple("0123456789")
    flips: bool = False


_MEANS_ONLY: dict[str, Any] = {"variances": "adam", "init_epochs": 0, "start": "capped"}
_AROUND_ZERO: dict[str, Any] = {"prior": "normal"}


def _term_baseline(source: str) -> Guide:
    source = f".networks.methods.baselines.{source}"
    return Guide(source, ("strength",), is_point=True, is_offered=False)


GUIDES = {
    "normal": Guide(".core.mean_field:AutoMeanField", is_mean_field=True),
    "softplus-normal": Guide(
        "pyro.infer.autoguide:AutoNormal", is_mean_field=True, is_offered=False
    ),
    "diagonal": Guide("pyro.infer.autoguide:AutoDiagonalNormal"),
    "low-rank": Guide("pyro.infer.autoguide:AutoLowRankMultivariateNormal", ("rank",)),
    "full": Guide("pyro.infer.autoguide:AutoMultivariateNormal"),
    "delta": Guide("pyro.infer.autoguide:AutoDelta", departure="point estimates", is_point=True),
    "eigen": Guide(".networks.methods.eigen:AutoEigen", is_mean_field=True),
    "kronecker": Guide(
        ".networks.methods.kronecker:AutoKronecker",
        ("curvature_weight",),
        uses=SVI_SETTINGS - VARIANCES,
        defaults=_MEANS_ONLY | {"lr": 3e-3, "curvature_weight": 2.0, "prior": "relative"},
        departure="variances from a curvature, with λ = {curvature_weight:g}",
        is_from_curvature=True,
    ),
    "tempered": Guide(  # `kronecker` with a `temperature`
        ".networks.methods.tempered:AutoTempered",
        ("curvature_weight", "temperature"),
        defaults=_MEANS_ONLY | _AROUND_ZERO | {"lr": 4e-3},
        departure="curvature with λ = {curvature_weight:g}, τ = {temperature:g}",
        is_mean_field=True,
        is_offered=False,
    ),
    "exact": Guide(
        ".networks.methods.conjugate:Conjugate",
        uses=OBJECTIVE | {"prior", "prior_scale", "refine_kl_weight", "draws"},
        defaults=_AROUND_ZERO,
        departure="exact linear regression on one-hot targets, over fixed features",
        dense_network=Entry(".config.build:random_layer"),
        requires={"shared_layers": 1, "head_layers": 1},
        refused_networks={
            "cnn": "It learns no features, so use --network patches, or --config kronecker."
        },
        labels=("classes",),
    ),
    "ewc": Guide(
        ".networks.methods.baselines.ewc:AutoEWC",
        ("curvature_weight",),
        is_point=True,
        is_offered=False,
    ),
    "frozen": Guide(
        ".networks.methods.baselines.frozen:AutoFrozenTrunk", is_point=True, is_offered=False
    ),
    "replay": Guide(".networks.methods.baselines.joint:Replay", is_point=True, is_offered=False),
    "er": _term_baseline("er:ExperienceReplay"),
    "der++": _term_baseline("der:DarkReplay"),
    "si": _term_baseline("si:SynapticIntelligence"),
    "lwf": _term_baseline("lwf:LearningWithoutForgetting"),
}

BASELINES = {
    "finetune": Baseline("delta", STEPS, {"init_epochs": 0, "lr": 3e-4}),
    "frozen": Baseline("frozen", STEPS, {"init_epochs": 0, "lr": 1e-2}),
    "ewc": Baseline("ewc", STEPS | OBJECTIVE | PRIOR, {"init_epochs": 0, "curvature_weight": 1e4}),
    "si": Baseline("si", STEPS, {"init_epochs": 0, "lr": 1e-3, "strength": 100.0}),
    "lwf": Baseline("lwf", STEPS, {"init_epochs": 0, "lr": 1e-3, "strength": 3.0}),
    "er": Baseline("er", STEPS, {"init_epochs": 0, "lr": 3e-4, "strength": 4.0}, True),
    "der++": Baseline("der++", STEPS, {"init_epochs": 0, "lr": 1e-3, "strength": 0.3}, True),
    "coreset-only": Baseline("replay", STEPS, {"init_epochs": 0}, needs_coreset=True),
    "joint": Baseline("replay", STEPS, {"init_epochs": 0}),
}

LIKELIHOODS = {
    "categorical": Likelihood(".networks.likelihoods.classes:Categorical", "classes"),
    "one-hot": Likelihood(".networks.likelihoods.classes:OneHot", "classes"),
    "calibrated": Likelihood(".networks.likelihoods.classes:CalibratedOneHot", "classes"),
    "gaussian": Likelihood(".networks.likelihoods.gaussian:Gaussian", "quantities"),
    "heteroscedastic": Likelihood(
        ".networks.likelihoods.heteroscedastic:Heteroscedastic", "quantities"
    ),
    "poisson": Likelihood(".networks.likelihoods.poisson:Poisson", "counts"),
    "multi-label": Likelihood(".networks.likelihoods.multi_label:MultiLabel", None),
}

BENCHMARKS = {
    "split-digits": Benchmark(".experiments.benchmarks.readers:digits"),
    "split-mnist": Benchmark(".experiments.benchmarks.readers:mnist"),
    "split-fashion-mnist": Benchmark(".experiments.benchmarks.readers:fashion_mnist", flips=True),
    "split-notmnist": Benchmark(
        ".experiments.benchmarks.readers:notmnist", "A/F,B/G,C/H,D/I,E/J", tuple("ABCDEFGHIJ")
    ),
    "permuted-mnist": Benchmark(".experiments.benchmarks.readers:mnist", order=None),
    "split-cifar100": Benchmark(
        ".experiments.benchmarks.readers:cifar100",
        ",".join(f"{first}-{first + 9}" for first in range(0, 100, 10)),
        tuple(map(str, range(100))),
        flips=True,
    ),
}


def scenario_of(tasks: str, heads: str | None, scenario: str | None) -> Any:
    """The scenario that is named, or else the one that `heads` stands for on these tasks."""
    if heads not in (None, "multi", "single"):
        raise unknown("kind of heads", heads, ("multi", "single"))
    if scenario not in (None, *SCENARIOS):
        raise unknown("scenario", scenario, SCENARIOS)
    if heads and scenario and (heads == "multi") != (scenario == "task"):
        raise InputError(f"--scenario {scenario} does not go with --heads {heads}. Drop --heads.")
    if tasks in BENCHMARKS and BENCHMARKS[tasks].order is None:
        return scenario or ("task" if heads == "multi" else "domain")
    return scenario or ("class" if heads == "single" else "task")


def check_division(benchmark: str, order: str | None, permutations: int | None) -> None:
    """A benchmark is divided into tasks either by class or by permutation."""
    is_permuted = BENCHMARKS[benchmark].order is None
    if is_permuted and order is not None:
        raise InputError(f"Every task of {benchmark} has all the classes. Drop the order.")
    if not is_permuted and permutations is not None:
        raise InputError(f"{benchmark} has no permutations. Drop them, or give an order.")


def name_of(value: object, entries: Mapping[str, Entry]) -> str | None:
    return next((name for name, entry in entries.items() if entry.load() is value), None)


def guide_factory(guide: Any) -> Any:
    if callable(guide):
        return guide
    if not isinstance(guide, str) or guide not in GUIDES:
        raise unknown("guide", guide, GUIDES)
    return GUIDES[guide].load()


def guide_variant(name: str, temperature: float | None) -> str:
    return "tempered" if name == "kronecker" and temperature else name


def guide_named(name: str) -> Guide:
    """A user's own guide may be mean-field. Its fit uses separate rates if it is not."""
    return GUIDES.get(name) or Guide(name, is_mean_field=True)


def guide_entry(guide: Any) -> Guide:
    """The entry of a learner's `guide` argument. A subclass has that of its nearest base."""
    kind = getattr(guide, "func", guide)  # the class inside a `functools.partial`
    if isinstance(kind, str):
        return guide_named(kind)
    names = (name_of(base, GUIDES) for base in getattr(kind, "__mro__", ()))
    return guide_named(next(filter(None, names), ""))

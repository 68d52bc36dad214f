"""A small GPT-2 learns four domains of Banking77's questions in turn, with its own head."""

import math
from statistics import fmean

import click
import pandas as pd
import torch
from convergence import spread
from pretrained import questions
from timing import print_table
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import GPT2Config, GPT2LMHeadModel

import pyro_vcl as vcl

DOMAINS, TOKENS, WORDS, WIDTH = 4, 16, 500, 48
EDGE, RARE = 0, 1  # the ids of a question's start and end, and of any word beyond the commonest
METHODS = ("kronecker", "finetune", "ewc", "joint")
EPOCHS = {"finetune": 5, "ewc": 10, "joint": 5}  # each fit of joint training goes on from the last


def domains(validation: bool) -> list[vcl.Task]:
    """A domain is a run of the intents in alphabetical order."""
    train, test = questions(validation)

    def words(table: pd.DataFrame) -> pd.Series:
        return table.text.str.lower().str.findall(r"[\w']+|[^\w\s]")

    commonest = words(train).explode().value_counts().index[: WORDS - 2]
    numbers = {word: number for number, word in enumerate(commonest, 2)}
    intents = sorted(set(train.category))

    def rows(table: pd.DataFrame, domain: int) -> tuple[Tensor, Tensor]:
        is_own = table.category.map(intents.index) * DOMAINS // len(intents) == domain
        questions = [
            torch.tensor([EDGE, *(numbers.get(word, RARE) for word in question), EDGE])
            for question in words(table[is_own])
        ]
        ids = pad_sequence(questions, batch_first=True, padding_value=-100)[:, : TOKENS + 1]
        return ids[:, :-1].clamp_min(EDGE), ids[:, 1:]

    return [vcl.Task(str(d + 1), train=rows(train, d), test=rows(test, d)) for d in range(DOMAINS)]


def new_learner(method: str, seed: int) -> vcl.VCL:
    torch.manual_seed(seed)
    no_dropout = dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop"), 0.0)
    sizes = {"vocab_size": WORDS, "n_positions": TOKENS, "n_embd": WIDTH, "n_layer": 2, "n_head": 2}
    config = GPT2Config(**sizes, **no_dropout, bos_token_id=EDGE, eos_token_id=EDGE)
    network = vcl.Network(GPT2LMHeadModel(config), own_head=True)
    if method not in EPOCHS:
        return vcl.VCL(network, guide=method, seed=seed)
    schedule = vcl.Schedule(epochs=EPOCHS[method], batch_size=32, lr=3e-3)
    options = {"curvature_weight": 1.0} if method == "ewc" else {}
    return vcl.baseline(method, network, schedule=schedule, seed=seed, **options)


def log_perplexities(learner: vcl.VCL, tasks: list[vcl.Task]) -> list[float]:
    """Of each domain, under the mean network, once all have been learned."""
    for task in tasks:
        learner.observe(*task.train)
    return [learner.predict(task.test[0], draws=0).score(task.test[1])["nll"] for task in tasks]


@click.command(help=__doc__)
@click.argument("methods", nargs=-1)
@click.option("--validation", is_flag=True, help="Score on held-out training rows.")
@click.option("--seeds", default=3, help="How many to run.")
def main(methods: tuple[str, ...], validation: bool, seeds: int) -> None:
    tasks, table = domains(validation), []
    for method in methods or METHODS:
        runs = [log_perplexities(new_learner(method, seed), tasks) for seed in range(seeds)]
        old = [math.exp(fmean(run[:-1])) for run in runs]
        worst = math.exp(max(max(run[:-1]) for run in runs))
        table.append([method, spread(old), f"{worst:.1f}", spread([math.exp(r[-1]) for r in runs])])
    print_table("Perplexity", ["Method", "Old domains", "Worst", "Last domain"], table)


if __name__ == "__main__":
    main()

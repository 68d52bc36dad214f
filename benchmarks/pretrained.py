"""Banking77 in seven tasks, with MiniLM's last block learned, frozen or fine-tuned."""

import os
from collections.abc import Callable
from pathlib import Path
from statistics import fmean
from typing import Any

import click
import pandas as pd
import torch
from convergence import SEEDS, spread
from timing import print_table
from torch import Tensor, nn
from transformers import AutoModel, AutoTokenizer

import pyro_vcl as vcl

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
TASKS, INTENTS_IN_A_TASK, MOST_TOKENS = 7, 11, 32


class LastBlock(nn.Module):
    """The last block, and the mean over a sentence's tokens. Padding comes in as zeros."""

    def __init__(self, block: Any) -> None:
        super().__init__()
        self.block = block

    def forward(self, states: Tensor) -> Tensor:
        mask = states.any(-1)
        attended, *_ = self.block.attention(states, mask[:, None, None])
        tokens = self.block.feed_forward_chunk(attended[mask])  # which skips the padding
        sums = tokens.new_zeros(len(states), tokens.shape[1]).index_add(
            0, mask.nonzero()[:, 0], tokens
        )
        return sums / mask.sum(1, keepdim=True)


@torch.no_grad()
def through(function: Callable[[Tensor], Tensor], tasks: list[vcl.Task]) -> list[vcl.Task]:
    """What is frozen is computed once, for all methods and seeds."""

    def rows(x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        return torch.cat([function(chunk) for chunk in x.split(64)]), y

    return [vcl.Task(task.name, train=rows(*task.train), test=rows(*task.test)) for task in tasks]


def questions(validation: bool) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Banking77's rows to learn, and those to score."""
    folder = Path(os.environ["PYRO_VCL_DATA"], "Banking77")
    train, test = (pd.read_csv(folder / f"{name}.csv") for name in ("train", "test"))
    if validation:
        is_held = train.groupby("category").cumcount() % 6 == 5
        train, test = train[~is_held], train[is_held]
    return train, test


def banking77(validation: bool) -> list[vcl.Task]:
    """The intents in alphabetical order, eleven to a task."""
    train, test = questions(validation)
    tokenizer, intents = AutoTokenizer.from_pretrained(MODEL), sorted(set(train.category))

    def rows(table: pd.DataFrame, task: int) -> tuple[Tensor, Tensor]:
        number = table.category.map(intents.index)
        is_own = number // INTENTS_IN_A_TASK == task
        texts = list(table.text[is_own])
        ids = tokenizer(texts, padding="max_length", truncation=True, max_length=MOST_TOKENS)
        return torch.tensor(ids.input_ids), torch.tensor(list(number[is_own] % INTENTS_IN_A_TASK))

    return [vcl.Task(str(t + 1), train=rows(train, t), test=rows(test, t)) for t in range(TASKS)]


def new_learner(method: str, block: LastBlock, seed: int) -> vcl.VCL:
    if method == "fine-tuning":
        schedule = vcl.Schedule(epochs=3, batch_size=32, lr=1e-4)
        return vcl.baseline("finetune", block, schedule=schedule, seed=seed)
    schedule = vcl.Schedule(epochs=4, batch_size=32, lr=0.05)
    if method == "frozen":
        return vcl.VCL(vcl.mlp(384), schedule=schedule, seed=seed)
    return vcl.VCL(block, prior=vcl.NamedPrior("pretrained", 0.3), schedule=schedule, seed=seed)


@click.command(help=__doc__)
@click.option("--validation", is_flag=True, help="Score on held-out training rows.")
def main(validation: bool) -> None:
    encoder = AutoModel.from_pretrained(MODEL, add_pooling_layer=False)
    block = LastBlock(encoder.encoder.layer.pop(-1)).eval()

    def early_blocks(ids: Tensor) -> Tensor:
        mask = ids != encoder.config.pad_token_id
        return encoder(ids, mask).last_hidden_state * mask[..., None]

    states = through(early_blocks, banking77(validation))
    for method in ("frozen", "pretrained", "fine-tuning"):
        tasks = through(block, states) if method == "frozen" else states
        learners = (new_learner(method, block, seed) for seed in SEEDS)
        runs = [vcl.run_tasks(learner, tasks, draws=0, score_each=False) for learner in learners]
        accuracies = [100 * run["average_accuracy"] for run in runs]
        worst_head = 100 * min(min(run["task_accuracy"]) for run in runs)
        nll = fmean(run["average_nll"] for run in runs)
        row = [spread(accuracies), f"{min(accuracies):.2f}", f"{worst_head:.2f}", f"{nll:.3f}"]
        print_table(method, ["Accuracy", "Worst seed", "Worst head", "NLL"], [row])


if __name__ == "__main__":
    main()

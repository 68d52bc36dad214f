"""The help pages, in sections by subject."""

from collections.abc import Sequence
from typing import Any

import click

SECTIONS = {
    "Tasks": "tasks order scenario heads permutations",
    "Columns of your data": "label ignore categorical weight add_columns allow_missing",
    "How your file is written": "decimal dates missing encoding header",
    "Text and photos": "text image encoder image_size cache",
    "Updating the model": "forget min_score force new_rows_only keep_outliers drop_outliers",
    "Network": "network shared_layers head_layers width channels augment likelihood "
    "outputs_by_task",
    "Posterior and prior": "guide rank curvature_weight temperature draws prior prior_scale "
    "centre_prior",
    "Fitting": "epochs init_epochs batch_size lr lr_decay objective kl_weight loss term strength "
    "variances start start_log_variance precision",
    "Coreset and refinement": "coreset size budget coreset_use refine_epochs refine_lr "
    "refine_batch_size refine_kl_weight",
    "Scoring": "score validation forward_transfer unseen",
    "Running": "seed imports jobs scheduler device data_dir as_json",
}
"""Each section's title, and the names of its options."""


class Sectioned(click.Command):
    """A command whose help opens with the options in `first`, and any that have no section."""

    def __init__(self, *arguments: Any, first: Sequence[str] = (), **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.first = first

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        options = {p.name: p for p in self.get_params(ctx) if isinstance(p, click.Option)}
        first = [options.pop(name) for name in self.first]
        sections = {
            title: [options.pop(name) for name in names.split() if name in options]
            for title, names in SECTIONS.items()
        }
        for title, members in {"Options": [*first, *options.values()], **sections}.items():
            if members:
                with formatter.section(title):
                    formatter.write_dl(filter(None, (m.get_help_record(ctx) for m in members)))

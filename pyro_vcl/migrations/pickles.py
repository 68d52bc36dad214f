"""The state of a pickled `Model`, which an estimator's pickle holds too.

It names `Model`, the estimators, `Reading`, `Dialect`, `Embedder`, `Document` and `Source` by their
modules, so those must stay where they are. A dataclass's field that it lacks takes its default.
"""

from typing import Any


def migrate_pickle(state: dict[str, Any]) -> dict[str, Any]:
    if "_stamp" in state:  # up to 0.2.0, a model knew one file
        stamp = state.pop("_stamp")
        state["_files"] = {stamp[0]: stamp[1:]} if stamp else {}
    return state

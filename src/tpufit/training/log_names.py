"""Keep a run's metric names, although Keras renumbers automatic ones with every new model."""

import re
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from tpufit.runtime.keras_internals import automatic_names


def under_names(known: Iterable[str], logs: dict[str, Any]) -> dict[str, Any]:
    """`logs`, with a name such as "auc_1" or "dense_7_loss" as it is among the `known` ones."""
    lost = set(known) - logs.keys()
    if not (lost and (new := logs.keys() - set(known))):
        return logs
    numbered = re.compile(rf"(?<![a-z\d])({'|'.join(map(re.escape, automatic_names()))})_\d+")

    def by_kind(names: set[str]) -> dict[str, list[str]]:
        kinds = defaultdict(list)
        # Shorter first, so that dense_9 comes before dense_10.
        for name in sorted(names, key=lambda name: (len(name), name)):
            kinds[numbered.sub(r"\1", name)].append(name)
        return kinds

    earlier = by_kind(lost)
    renamed: dict[str, str] = {}
    for kind, names in by_kind(new).items():
        if len(names) == len(earlier[kind]):
            renamed.update(zip(names, earlier[kind], strict=True))
    return {renamed.get(name, name): value for name, value in logs.items()}

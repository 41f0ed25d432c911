"""Mixup and cutmix, inside the compiled step.

There a batch is whole and has no padding, so the result does not depend on devices, hosts or
microbatches. Each row is mixed with the one before it, which costs a device one row of traffic.
All rows of a step have one share, so any loss can be taken with the labels of both parts.
"""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from tpufit.columns import Column, describe_columns, with_roles
from tpufit.console import say
from tpufit.data.layouts import covering, is_picture, plane_of
from tpufit.data.mask_windows import masks_in_windows
from tpufit.errors import TpufitError, option
from tpufit.models.interface import PARTNER, PARTNER_SHARE, Batch, Model
from tpufit.program.workload import Workload

# Keeps these draws apart from those of a model that makes a key of the same seed.
_STREAM = 0x6D6978
_RANKS = (np.arange(1024) + 0.5) / 1024
_TEXT_KINDS = ("text", "question_answering")
_EXAMPLES_LOOKED_AT = 8


class Draw(NamedTuple):
    """One step's choice: cutmix or mixup, the partner's share, and the box's relative centre."""

    cuts: Any
    share: Any
    centre: Any


class Mixer:
    """Blends what is a measurement. Ids and labels are those of a row's larger part."""

    def __init__(self, workload: Workload, model: Model) -> None:
        self._mixup, self._cutmix, self._seed = workload.mixup, workload.cutmix, workload.seed
        inputs, labels = (with_roles(workload.columns, role) for role in "xy")
        self._signals = _signals(inputs, workload)
        self._blended = {n for n, c in inputs.items() if _is_float(c) or n in self._signals}
        self._blends_labels = model.predicts_numbers and all(map(_is_float, labels.values()))

    def draw(self, step: Any) -> Draw:
        from scipy.special import betaincinv  # It is slow to import, and few jobs mix.

        key = jax.random.fold_in(jax.random.fold_in(jax.random.key(self._seed), _STREAM), step)
        coin, rank, *centre = jax.random.uniform(key, (4,))
        cuts = coin < 0.5 if self._mixup and self._cutmix else bool(self._cutmix)
        # From a table, since the loops of jax.random.beta take seconds to compile.
        quantiles = [betaincinv(a or 1, a or 1, _RANKS) for a in (self._cutmix, self._mixup)]
        place = (rank * len(_RANKS)).astype(jnp.int32)
        return Draw(cuts, jnp.where(cuts, *quantiles)[place], centre)

    def mixed(self, batch: Batch, draw: Draw) -> Batch:
        """The mixed rows, with the labels and weights of their smaller parts under `PARTNER`."""
        partner = {name: jnp.roll(array, 1, 0) for name, array in batch.items()}
        boxes = self._boxes(batch, draw) if self._cutmix else {}
        share = draw.share
        if boxes:  # The edge of the picture may have cut the box short.
            share = jnp.where(draw.cuts, boxes[self._signals[0]].mean(dtype="float32"), share)
        result = {}
        for name, own in batch.items():
            other, is_input = partner[name], name in with_roles(batch, "x")
            if name in self._blended:
                parts = [_blend(own, other, share)]
            elif self._blends_labels and not is_input:
                parts = [_blend(own.astype("float32"), other, share)]
            else:
                parts = [jnp.where(share > 0.5, other, own), jnp.where(share > 0.5, own, other)]
            if name in boxes:
                pasted = jnp.where(boxes[name], other, own)
                parts = [jnp.where(draw.cuts, pasted, part) for part in parts]
            result[name] = parts[0]
            if len(parts) > 1 and not is_input:
                result[f"{PARTNER}/{name}"] = parts[1]
        if not self._blends_labels:
            result[PARTNER_SHARE] = jnp.full(len(own), jnp.minimum(share, 1 - share))
        return result

    def _boxes(self, batch: Batch, draw: Draw) -> dict[str, jax.Array]:
        """For each picture, and each label that covers the first, where the partner shows."""
        shapes = {name: array.shape[1:] for name, array in batch.items()}
        planes = {name: plane_of(shapes[name]) for name in self._signals}
        planes |= covering(shapes[self._signals[0]], with_roles(shapes, "y", "sample_weight"))
        return {name: _box(shapes[name], axes, draw) for name, axes in planes.items()}


def check_mixing(workload: Workload, model: Model) -> None:
    """Refuse a job whose examples cannot be mixed, and say what is left as it is."""
    asked = " and ".join(option(n) for n in ("mixup", "cutmix") if getattr(workload, n))
    inputs, labels = (with_roles(workload.columns, role) for role in "xy")
    signals = _signals(inputs, workload)
    ids = [name for name, c in inputs.items() if not _is_float(c) and name not in signals]

    def refusal(reason: str, instead: str = "") -> TpufitError:
        fix = f"Leave out {asked}{instead and ', or '}{instead}."
        return TpufitError("bad-argument", f"{asked} cannot apply: {reason}.", fix)

    if model.mixing_obstacle:
        raise refusal(model.mixing_obstacle, "mix the examples in your own code")
    if not labels:
        raise refusal("the data has no labels")
    if workload.batch_size < 2:
        raise refusal("a batch has only one example", f"raise {option('batch_size')}")
    regularise = f"use {option('label_smoothing')} and {option('ema')}"
    if (workload.data.features or {}).get("kind") in _TEXT_KINDS:
        raise refusal("the inputs are token ids, and a blend of two ids means nothing", regularise)
    if not signals and (len(ids) == len(inputs) or any(inputs[name].shape for name in ids)):
        named = describe_columns({name: inputs[name] for name in ids})
        raise refusal(
            f"{named} may be token ids or categories, and a blend of two ids means nothing",
            "pass them as floats if they are measurements",
        )
    if not signals and not ids and any(layer.kind == "Embedding" for layer in model.layers):
        raise refusal(
            "the model has an Embedding, so its float inputs may be token ids or categories",
            "pass the ids as whole numbers in an input of their own",
        )
    if workload.cutmix and not signals:
        raise TpufitError(
            "bad-argument",
            f"{option('cutmix')} needs images, clips, volumes or sound, but the inputs are "
            f"{describe_columns(inputs)}.",
            f"Use {option('mixup')} instead.",
        )
    if workload.cutmix:
        shapes = {name: column.shape for name, column in labels.items() if len(column.shape) > 1}
        if loose := shapes.keys() - covering(inputs[signals[0]].shape, shapes).keys():
            raise refusal(
                f"{describe_columns({name: labels[name] for name in loose})} is neither one label "
                f"an example nor a mask of the size of {signals[0]}, so no box can be cut from it",
                f"use only {option('mixup')}",
            )
    if workload.mixup and (whole := [name for name in signals if not _is_float(inputs[name])]):
        first = masks_in_windows(workload.data, workload.columns).first(_EXAMPLES_LOOKED_AT)
        for name in whole:
            if name in first and (first[name].min(), first[name].max()) == (0, 1):
                raise refusal(
                    f"{name} holds only 0 and 1, as {inputs[name].dtype}, with nothing between",
                    f"use only {option('cutmix')}, or pass floats",
                )
    if ids:
        say(f"Whole numbers are not blended: a mixed row has its larger part's {', '.join(ids)}.")


def _signals(inputs: Mapping[str, Column], workload: Workload) -> list[str]:
    """The pictures and sounds among the inputs, the largest first."""
    is_sound = (workload.data.features or {}).get("kind") == "audio"
    names = [name for name, c in inputs.items() if is_picture(c.shape, c.dtype) or is_sound]
    names.sort(key=lambda name: -math.prod(inputs[name].shape))
    return names[:1] if is_sound else names


def _is_float(column: Column) -> bool:
    return bool(jnp.issubdtype(column.dtype, jnp.inexact))


def _blend(own: jax.Array, other: jax.Array, share: Any) -> jax.Array:
    """In the dtype that the model is used to, so whole numbers are rounded."""
    blend = (1 - share) * own.astype(wide := jnp.result_type(own, np.float32))
    blend += share * other.astype(wide)
    return (blend if jnp.issubdtype(own.dtype, jnp.inexact) else blend.round()).astype(own.dtype)


def _box(shape: tuple[int, ...], axes: tuple[int, ...], draw: Draw) -> jax.Array:
    """A mask that broadcasts against `shape`. The box runs through any frames or slices."""
    inside = jnp.ones((1,) * len(shape), bool)
    for axis, centre in zip(axes, draw.centre, strict=False):
        length = shape[axis]
        half = jnp.floor(length * draw.share ** (1 / len(axes))) // 2
        offsets = jnp.arange(length) - jnp.floor(centre * length)
        along = (-half <= offsets) & (offsets < half)
        inside &= along.reshape([length if each == axis else 1 for each in range(len(shape))])
    return inside

"""What each layer keeps for the backward, what that costs in memory, and the fastest choice that fits."""

from __future__ import annotations

import bisect
from dataclasses import dataclass, replace
from typing import NamedTuple

TILES = (2, 4, 8)  # with more, attention's backward would still set the peak
MARGIN = 1.3  # on estimated sizes, wherever caution costs little speed


class LayerPlan(NamedTuple):
    """By default a layer keeps its input and its attention's result on the GPU, and recomputes the rest."""

    kept: int = 0  # the last layers keep everything
    offloaded: int = 0  # the first ones, which the backward needs last, keep theirs on the host
    recomputed: int = 0  # the first ones keep only their input, and so run attention twice
    mlp_tiles: int = 1  # in the layers that recompute


class PlanOverrides(NamedTuple):
    """The parts of a plan that the user has fixed."""

    kept: int | None = None
    offload: bool | None = None
    recomputed: int | None = None
    mlp_tiles: int | None = None


class Activations(NamedTuple):
    """What one part of a layer adds to the fields of `Costs` that have these names, in values for each token."""

    rest: float = 0
    in_attention: float = 0
    around_mlp: float = 0
    in_mlp: float = 0


class Shares(NamedTuple):
    """One layer's sizes, as fractions of the fields of `Costs` that have these names."""

    attention: float = 1.0
    rest: float = 1.0
    in_attention: float = 1.0
    around_mlp: float = 1.0
    in_mlp: float = 1.0


@dataclass(frozen=True)
class Costs:
    """Bytes, in one forward and backward pass. Where layers differ in size, each field is the largest layer's."""

    layers: int
    input: float  # of a layer
    attention: float  # its result
    rest: float  # of what a layer saves when it recomputes nothing
    in_attention: float  # alive in a layer's backward while attention's runs
    around_mlp: float  # the same, beside the MLP's
    in_mlp: float  # the part of which tiles divide
    loss: float
    first_gradients: float = 0  # that exist from the backward's start, beside the loss's own
    layer_gradients: float = 0  # that each layer's backward adds
    unfilled: float = 0  # of the pages that an offloaded layer takes
    shared: float = 0  # that all layers read, and that stay on the GPU throughout
    shares: tuple[Shares, ...] = ()  # for each layer, where they differ
    tiles_cost_time: bool = False  # as when each reads all the experts again, or unpacks 4-bit weights

    def on_host(self, plan: LayerPlan) -> float:
        return sum(self._saved(plan, layer) + self.unfilled for layer in range(plan.offloaded))

    def on_gpu(self, plan: LayerPlan) -> float:
        """Return the peak, which comes in the loss or in some layer's backward."""
        peak = resident = arriving = 0.0
        for layer in range(self.layers):
            tiles = 1 if layer >= self.layers - plan.kept else plan.mlp_tiles
            own = self._shares(layer)
            in_mlp = own.around_mlp * self.around_mlp + own.in_mlp * self.in_mlp / tiles
            working = self.input + own.attention * self.attention + max(own.in_attention * self.in_attention, in_mlp)
            gradients = self.first_gradients + (self.layers - layer) * self.layer_gradients
            peak = max(peak, resident + arriving + working + gradients)
            saved = self._saved(plan, layer)
            resident, arriving = (resident, saved) if layer < plan.offloaded else (resident + saved, 0)
        return self.shared + max(peak, resident + self.loss)

    def with_margin(self) -> Costs:
        estimated = ("rest", "in_attention", "around_mlp", "in_mlp")
        return replace(self, **{name: MARGIN * getattr(self, name) for name in estimated})

    def most_offloaded(self, plan: LayerPlan, host_room: float) -> LayerPlan:
        counts = range(1, self.layers - plan.kept + 1)
        fitting = bisect.bisect(counts, host_room, key=lambda count: self.on_host(plan._replace(offloaded=count)))
        return plan._replace(offloaded=fitting)

    def least_offloaded(self, plan: LayerPlan, gpu_room: float) -> LayerPlan:
        """Return the plan that offloads the fewest layers and fits, or else `plan`, which offloads the most."""
        plans = [plan._replace(offloaded=count) for count in range(plan.offloaded)]
        return next((fewer for fewer in plans if self.on_gpu(fewer) <= gpu_room), plan)

    def _saved(self, plan: LayerPlan, layer: int) -> float:
        own = self._shares(layer)
        if layer >= self.layers - plan.kept:
            return self.input + own.attention * self.attention + own.rest * self.rest
        return self.input + (0 if layer < plan.recomputed else own.attention * self.attention)

    def _shares(self, layer: int) -> Shares:
        return self.shares[layer] if self.shares else _WHOLE


_WHOLE = Shares()


def choose(costs: Costs, gpu_room: float, host_room: float, overrides: PlanOverrides) -> LayerPlan:
    """Return the fastest plan that fits, or else the smallest. Offloading costs least, then tiles, then attention."""
    cautious, others = costs.with_margin(), costs.layers - (overrides.kept or 0)
    for recomputed in range(others + 1) if overrides.recomputed is None else [overrides.recomputed]:
        for tiles in [overrides.mlp_tiles] if overrides.mlp_tiles else [1, max(TILES)]:
            plan = LayerPlan(overrides.kept or 0, others if overrides.offload else 0, recomputed, tiles)
            plan = costs.most_offloaded(plan, host_room) if overrides.offload is None else plan
            if cautious.on_gpu(plan) <= gpu_room and costs.on_host(plan) <= host_room:
                return _relaxed(cautious, plan, gpu_room, overrides)
        if costs.on_gpu(plan) <= gpu_room and costs.on_host(plan) <= host_room:
            break
    return _fewest_tiles(cautious, plan, cautious.on_gpu(plan), overrides)


def _fewest_tiles(costs: Costs, plan: LayerPlan, gpu_room: float, overrides: PlanOverrides) -> LayerPlan:
    if overrides.mlp_tiles or not costs.tiles_cost_time:
        return plan
    plans = [plan._replace(mlp_tiles=tiles) for tiles in TILES if tiles < plan.mlp_tiles]
    return next((fewer for fewer in plans if costs.on_gpu(fewer) <= gpu_room), plan)


def _relaxed(costs: Costs, plan: LayerPlan, gpu_room: float, overrides: PlanOverrides) -> LayerPlan:
    """Spend the room that is left: on fewer tiles, on fewer transfers, and then on less recomputing."""
    plan = _fewest_tiles(costs, plan, gpu_room, overrides)
    if overrides.offload is None:
        plan = costs.least_offloaded(plan, gpu_room)
    if overrides.kept is None and plan.offloaded == 0 and plan.mlp_tiles == 1:
        counts = range(1, costs.layers - plan.recomputed + 1)
        plan = plan._replace(kept=bisect.bisect(counts, gpu_room, key=lambda n: costs.on_gpu(plan._replace(kept=n))))
    return plan

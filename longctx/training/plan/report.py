"""The plan in words and in a table, as `longctx plan` prints it."""

import math

import numpy as np
from peft import PeftModel
from torch import nn

from longctx.config import Recipe
from longctx.hf.model_info import ModelInfo
from longctx.memory.capacity import GIB
from longctx.memory.layer_plan import LayerPlan
from longctx.models.flops import ModelFlops
from longctx.models.loading import dry_run
from longctx.models.lora.summary import describe_lora
from longctx.models.spec import describe_model
from longctx.models.weights.four_bit import four_bit_scale_bytes
from longctx.training.plan.advice import longest_context, refuse_unless_it_fits
from longctx.training.plan.fit import Plan, fit
from longctx.training.plan.footprint import Parts, count_values
from longctx.training.plan.hardware import ASSUMED_GPU, Hardware
from longctx.training.plan.speed import launch_seconds, step_work
from longctx.training.reporting.metrics import peak_tflops
from longctx.training.runtime.settings import resolve_recipe


def show_plan(recipe: Recipe) -> None:
    recipe, spec = describe_model(resolve_recipe(recipe, planning=True))
    hardware = Hardware.of(recipe)
    # Whether this machine could run them is no matter for a plan.
    model = dry_run(recipe, spec, check_kernels=False)
    plan = fit(recipe, model, hardware)
    print(_introduction(recipe, hardware), _table(plan), describe_layers(plan.layers, plan.costs.layers), sep="\n\n")
    if isinstance(model, PeftModel):
        print(*describe_lora(model), sep="\n")
    longest = longest_context(recipe, model, hardware)
    proviso = ", given enough host memory" if math.isinf(hardware.host_bytes) else ""
    print(f"The longest context that fits is {longest:,} tokens{proviso}." if longest else "1,024 tokens do not fit.")
    refuse_unless_it_fits(recipe, spec, model, plan)
    print(_speed(recipe, model, plan))


def describe_layers(plan: LayerPlan, layers: int) -> str:
    counts = {
        "keep everything": plan.kept,
        "keep their input and attention's result": layers - plan.kept - plan.recomputed,
        "keep only their input, and attend twice": plan.recomputed,
    }
    sentence = f"Of {layers} layers, " + "; ".join(f"{count} {what}" for what, count in counts.items() if count)
    sentence += f". The first {plan.offloaded} offload that to the host" if plan.offloaded else ""
    return sentence + (f". The MLP runs in {plan.mlp_tiles} tiles." if plan.mlp_tiles > 1 else ".")


def _introduction(recipe: Recipe, hardware: Hardware) -> str:
    training = "all weights" if recipe.lora_r is None else f"LoRA of rank {recipe.lora_r}"
    gpu = hardware.gpu_name or "GPU"
    host = "any host memory" if math.isinf(hardware.host_bytes) else f"{hardware.host_bytes / GIB:.0f} GiB a machine"
    lines = [
        f"{recipe.model_name_or_path}: {training} at {recipe.max_length:,} tokens in {recipe.dtype}",
        f"On {hardware.ranks} x {gpu} of {hardware.gpu_bytes / GIB:.1f} GiB, with {host}; engine {recipe.engine}",
    ]
    if hardware.gpu_name is None and None in (recipe.gpu_memory_gib, recipe.host_memory_gib):
        lines.append("This machine has no GPU; give yours with --gpu_memory_gib and --host_memory_gib.")
    return "\n".join(lines)


def _table(plan: Plan) -> str:
    state, hardware = plan.state, plan.hardware
    rows = [
        *zip(Parts._fields, state.gpu, (hardware.local_ranks * part for part in state.host), strict=True),
        ("activations", plan.gpu_activations, hardware.local_ranks * plan.costs.on_host(plan.layers)),
        ("writing final/", 0, state.in_export),
        ("peak", plan.gpu_peak, plan.host_peak),
        ("usable", hardware.gpu_room, hardware.host_room),
    ]
    lines = [f"{name:16}{gpu / GIB:10.1f}{host / GIB:12.1f}" for name, gpu, host in rows]
    return "\n".join([f"{'GiB':16}{'each GPU':>10}{'each host':>12}", *lines])


def _speed(recipe: Recipe, model: nn.Module, plan: Plan) -> str:
    name, layers = plan.hardware.gpu_name or ASSUMED_GPU, max(plan.costs.layers, 1)
    if (peak := peak_tflops(name)) is None:
        return f"longctx does not know the peak speed of the {name}, and so gives no step time."
    groups = plan.hardware.ranks // recipe.sequence_parallel_size
    rows = np.full(recipe.per_device_train_batch_size * recipe.gradient_accumulation_steps * groups, recipe.row_length)
    flops, tokens = ModelFlops(ModelInfo.of(model)), int(rows.sum())
    forwards = recipe.gradient_accumulation_steps * plan.hardware.ranks
    quantized = count_values(four_bit_scale_bytes(model))
    work = step_work(flops, rows, plan.layers, layers, forwards, quantized, is_hopper="H100" in name or "H200" in name)
    at_peak = 1e12 * peak * plan.hardware.ranks
    launching = recipe.gradient_accumulation_steps * launch_seconds(flops, plan.layers, layers)
    seconds, reference = max(work.step / at_peak, launching), work.forward / at_peak
    lines = [
        f"Estimated on the {name}: {seconds:.1f} s a step, {tokens / seconds:,.0f} tokens/s, "
        f"MFU {flops(rows) / seconds / at_peak:.0%}.",
        "That is for one document a row in bfloat16, with all transfers hidden.",
    ]
    if recipe.objective == "dpo":
        lines.append(
            f"DPO first scores each pair once with the starting model: {reference:.1f} s a step, so "
            f"{tokens / (seconds + reference):,.0f} tokens/s over one epoch. A pair's prompt counts once."
        )
    return "\n".join(lines)

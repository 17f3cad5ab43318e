"""The gradient check: one step of a recipe's set-up on a shrunken model, against the stock model in one process."""

import dataclasses
import json
import tempfile
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors.torch import save_model
from torch import Tensor
from transformers import PreTrainedConfig, set_seed

from longctx.config import Recipe, Source
from longctx.data.corpus import Corpus
from longctx.data.documents import Encoder
from longctx.data.mix import Mix
from longctx.data.sources import Files
from longctx.data.steps import Steps
from longctx.errors import UserError
from longctx.hf.mixers.recurrent.forwards import use_pytorch_functions
from longctx.memory.layer_plan import LayerPlan
from longctx.models.building import build_model
from longctx.models.loading import attention_backends, dry_run
from longctx.models.lora import TrainableModel, make_trainable
from longctx.models.repository import GENERATION_CONFIG, Repository
from longctx.models.shrink import shrink_config
from longctx.models.spec import ModelSpec, describe_model
from longctx.training.engines import Engine, engine_class
from longctx.training.objectives import SftObjective
from longctx.training.plan.fit import plan_overrides
from longctx.training.runtime.distributed import DistributedContext
from longctx.training.runtime.hooks import ProcessHooks
from longctx.training.runtime.settings import resolve_recipe

TOLERANCES = {"float32": (1e-5, 1e-4), "bfloat16": (5e-3, 5e-2)}  # relative, of the loss and of the gradient
MAX_LENGTH = 1024
# One step of SGD shows the gradient on every engine. A large one keeps it clear of the weights' own rounding.
LEARNING_RATE = 1024.0


class _Outcome(NamedTuple):
    loss: float
    gradients: dict[str, Tensor]


def check_gradient(recipe: Recipe, hooks: ProcessHooks) -> None:
    """Print how far the step is from the stock model's, and raise a `UserError` if that is too far."""
    recipe, spec = describe_model(resolve_recipe(recipe))
    overrides = plan_overrides(recipe, dry_run(recipe, spec))
    with DistributedContext(recipe, spec.config, hooks) as distributed, tempfile.TemporaryDirectory() as folder:
        if recipe.fp8_attention or recipe.fp8_linear or recipe.load_in_4bit:
            distributed.print("FP8 and 4 bits are off for this check, since their rounding would hide a fault.")
        spec = ModelSpec(shrink_config(spec.config), Repository(folder), lora=spec.lora)
        config, vocab = spec.config, spec.vocab_size
        set_seed(recipe.seed)  # every rank writes the same model and rows for itself
        stock = build_model(recipe, config)
        Path(folder, GENERATION_CONFIG).write_text("{}")
        # Not save_pretrained, which writes on rank 0 alone.
        save_model(stock, f"{folder}/model.safetensors", {"format": "pt"})
        recipe = _for_one_exact_step(recipe, folder)
        rows = recipe.per_device_train_batch_size * recipe.gradient_accumulation_steps * distributed.parallel.data_size
        documents = _random_documents(rows, recipe.max_length, vocab)
        file = Path(folder, "rows.jsonl")
        file.write_text("".join(json.dumps({"input_ids": document.tolist()}) + "\n" for document in documents))
        encoder = Encoder(None, vocab, recipe.max_length, "error")
        mix = Mix([Corpus(Files(Source(path="random documents"), [file]), encoder, cache_dir=folder)], recipe)
        (step,) = Steps(mix, recipe, distributed.parallel.data_rank, distributed.parallel.data_size)

        plan = LayerPlan(bool(overrides.kept), 0, bool(overrides.recomputed), overrides.mlp_tiles or 1)
        engine = engine_class(recipe)(recipe, spec, distributed, plan)
        before = _weights(engine)
        loss = engine.train_step(step, SftObjective(distributed), LEARNING_RATE)["loss"]
        after = _weights(engine)
        if distributed.is_main:
            gradients = {name: (before[name] - after[name]) / LEARNING_RATE for name in before}
            stock = type(stock).from_pretrained(
                folder, config=stock.config, dtype=torch.float32, attn_implementation="eager", use_kernels=False
            )
            use_pytorch_functions(stock)
            stock = make_trainable(stock, recipe, spec).eval()
            stock.load_state_dict(before, strict=False)
            used = [torch.tensor(mix[document].input_ids).long() for document in step.documents.tolist()]
            _report(recipe, config, distributed, _Outcome(loss, gradients), _reference(stock, used))
        distributed.barrier()


def _for_one_exact_step(recipe: Recipe, model_folder: str) -> Recipe:
    """Return the recipe for one short step of plain SGD on that model, without whatever rounds or is random."""
    return dataclasses.replace(
        recipe, model_name_or_path=model_folder, random_init=False, max_length=min(recipe.max_length, MAX_LENGTH),
        max_steps=1, optim="sgd", weight_decay=0.0, max_grad_norm=0.0, lora_dropout=0.0, fp8_attention=False,
        fp8_linear=False, load_in_4bit=False,
    )  # fmt: skip


def _random_documents(rows: int, length: int, vocab: int) -> list[Tensor]:
    """Return documents of very different lengths, enough to fill a step."""
    lengths = [max(int(length * share), 2) for _ in range(rows) for share in (0.62, 0.27, 0.08, 0.01)]
    return [torch.randint(vocab, (count,)) for count in lengths]


def _weights(engine: Engine) -> dict[str, Tensor]:
    return {name: weight.float() for name, weight in engine.trained_weights()}


def _reference(model: TrainableModel, documents: list[Tensor]) -> _Outcome:
    """Return the mean loss over all targets and its gradient, running the model on each document alone."""
    targets, total = sum(len(document) - 1 for document in documents), 0.0
    for document in sorted(documents, key=len):  # dynamic RoPE remembers the longest input so far
        logits = model(input_ids=document[None]).logits[0, :-1]
        loss = torch.nn.functional.cross_entropy(logits, document[1:], reduction="sum") / targets
        loss.backward()
        total += loss.item()
    return _Outcome(total, {name: p.grad for name, p in model.named_parameters() if p.grad is not None})


def _report(
    recipe: Recipe, config: PreTrainedConfig, distributed: DistributedContext, got: _Outcome, want: _Outcome
) -> None:
    norm = torch.nn.utils.get_total_norm
    differences = [got.gradients[name] - exact for name, exact in want.gradients.items()]
    gradient_error = norm(differences) / norm(list(want.gradients.values()))
    errors = abs(got.loss - want.loss) / want.loss, gradient_error.item()
    limits = TOLERANCES[str(recipe.dtype)]
    backends = " and ".join(attention_backends(recipe, config))
    print(f"engine {recipe.engine}, {recipe.dtype}, {f'attention backend {backends}' if backends else 'no attention'}")
    print(distributed.parallel)
    print(f"loss {got.loss:.6f} against {want.loss:.6f}: relative difference {errors[0]:.1e}, at most {limits[0]:.0e}")
    print(f"gradient: relative difference {errors[1]:.1e}, at most {limits[1]:.0e}")
    if not all(error <= limit for error, limit in zip(errors, limits, strict=True)):
        raise UserError("the check failed: this set-up does not give the gradient of one process")
    print("The check passed.")

"""The recipe, and the rules for how its keys combine."""

from collections.abc import Iterator
from dataclasses import dataclass, fields
from pathlib import Path

from longctx.config import groups
from longctx.config.keys import as_list, range_problem
from longctx.config.schedules import schedule_problems
from longctx.config.sources import Source, column_problems
from longctx.errors import RecipeError


@dataclass(frozen=True, kw_only=True)
class Recipe(  # a dataclass lists the fields of its last base first
    groups.ParallelKeys,
    groups.MemoryKeys,
    groups.SharingKeys,
    groups.EvaluationKeys,
    groups.SavingKeys,
    groups.RopeKeys,
    groups.LoraKeys,
    groups.OptimizerKeys,
    groups.StepKeys,
    groups.ObjectiveKeys,
    groups.DataKeys,
    groups.ModelKeys,
):
    """Every key of a recipe, each of which is also a flag. Making one checks the values and how they combine."""

    def __post_init__(self) -> None:
        problems = [*filter(None, (range_problem(key, getattr(self, key.name)) for key in fields(self)))]
        for rules in (_basic_problems, _lora_problems, _data_problems, _objective_problems, schedule_problems):
            problems += rules(self)
        if problems:
            raise RecipeError(problems)

    @property
    def row_length(self) -> int:
        """The most tokens that a row can hold. If `max_length` counts only one answer, the other may be as long."""
        return self.max_length * (2 if self.max_length_counts == "longer_answer" else 1)

    @property
    def order_seed(self) -> int:
        """The seed of the order in which rows are trained."""
        return self.seed if self.data_seed is None else self.data_seed

    @property
    def selection_seed(self) -> int:
        """The seed that chooses the rows of `test_split_size` and `row_share`."""
        return self.seed if self.split_seed is None else self.split_seed


def _basic_problems(recipe: Recipe) -> Iterator[str]:
    for name in ("model_name_or_path", "output_dir", "lora_target_modules", "needle_depths", "needle_keys"):
        if not getattr(recipe, name):
            yield f"{name} is not set; give it in the recipe or as --{name}"
    for name in ("warmup_steps", "save_steps", "eval_steps", "test_split_size"):
        if (value := getattr(recipe, name)) and value > 1 and value % 1:
            yield f"{name} must be a whole number, or a share below 1, not {value}"
    for kind in ("save", "eval"):
        strategy, steps = getattr(recipe, f"{kind}_strategy"), getattr(recipe, f"{kind}_steps")
        if strategy is not None and (strategy == "steps") != (steps is not None):
            yield f"{kind}_steps goes with {kind}_strategy steps, and with no other"
    if recipe.rope_long_factor is not None and recipe.rope_type != "longrope":
        yield "rope_long_factor needs rope_type longrope"
    if recipe.push_to_hub and not recipe.save_final:
        yield "push_to_hub uploads final/, and so needs save_final"
    if recipe.load_in_4bit and recipe.engine not in (None, "ddp", "fsdp"):
        yield f"load_in_4bit needs engine ddp or fsdp, not {recipe.engine}"
    if recipe.optim == "adamw_torch_8bit" and recipe.engine not in (None, "ddp"):
        yield f"optim adamw_torch_8bit needs engine ddp, not {recipe.engine}"


def _lora_problems(recipe: Recipe) -> Iterator[str]:
    is_adapter = Path(recipe.model_name_or_path, "adapter_config.json").expanduser().is_file()
    has_lora = recipe.lora_r is not None or is_adapter
    changed = [name for name in _changed_keys(recipe, groups.LoraKeys) if name != "load_in_4bit"]
    if changed and not has_lora:
        yield f"{_are(changed)} set but lora_r is not, so every weight would train; set lora_r"
    if recipe.load_in_4bit and (not has_lora or recipe.random_init or recipe.fp8_linear):
        yield "load_in_4bit needs lora_r, and goes with neither random_init nor fp8_linear"


def _data_problems(recipe: Recipe) -> Iterator[str]:
    yield from column_problems(recipe.columns)
    are_limited = all(isinstance(entry, Source) and entry.max_tokens for entry in as_list(recipe.dataset))
    if recipe.streaming and not recipe.max_steps and not are_limited:
        yield "streaming needs max_steps, or a max_tokens for each dataset"
    if any(isinstance(entry, Source) and entry.weight for entry in as_list(recipe.eval_dataset)):
        yield "eval_dataset is read once through, and takes no weight; max_tokens can shorten it"
    is_sampled = any(isinstance(entry, Source) and entry.row_share for entry in as_list(recipe.dataset))
    if recipe.streaming and (recipe.test_split_size or is_sampled):
        yield "test_split_size and row_share draw from all rows, and so do not go with streaming"
    if recipe.test_split_size and recipe.eval_dataset:
        yield "test_split_size and eval_dataset both give the held-out data; remove one"
    if max(recipe.needle_lengths or [0]) > recipe.max_length:
        yield f"needle_lengths goes beyond max_length {recipe.max_length}; raise that"


def _objective_problems(recipe: Recipe) -> Iterator[str]:
    if recipe.objective != "dpo" and (changed := _changed_keys(recipe, groups.ObjectiveKeys)):
        yield f"{_are(changed)} only for objective dpo"
    for name in ("completion_only_loss", "assistant_only_loss"):
        if recipe.objective == "dpo" and not getattr(recipe, name):
            yield f"objective dpo never trains on prompts; remove {name}"
    if not recipe.loss_type or len(recipe.loss_weights or recipe.loss_type) != len(recipe.loss_type):
        yield "loss_type needs at least one term, and loss_weights one weight for each"


def _changed_keys(recipe: Recipe, group: type[groups.Group]) -> list[str]:
    """Return the names of the group's keys that are not at their defaults."""
    return [key.name for key in fields(group) if getattr(recipe, key.name) != key.metadata["default"]]


def _are(names: list[str]) -> str:
    return f"{', '.join(names)} {'is' if len(names) == 1 else 'are'}"

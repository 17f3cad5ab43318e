"""Other trainers' keys. TRL's and transformers' are translated, and Axolotl's get the line to write instead."""

from longctx.recipe_files.draft import Draft
from longctx.recipe_files.foreign import axolotl, trl
from longctx.recipe_files.foreign.trl_table import TRL_KEYS

__all__ = ["OTHER_NAMES", "TRL_KEYS", "translate"]

# What LLaMA-Factory, torchtune and many scripts call longctx's keys. These are only suggested.
OTHER_NAMES = {
    "model": "model_name_or_path", "model_name": "model_name_or_path", "model_id": "model_name_or_path",
    "revision": "model_revision", "train_dataset": "dataset", "train_file": "dataset", "data_path": "dataset",
    "validation_file": "eval_dataset", "val_size": "test_split_size", "test_size": "test_split_size",
    "cutoff_len": "max_length", "max_seq_len": "max_length", "seq_len": "max_length", "block_size": "max_length",
    "lr": "learning_rate", "epochs": "num_train_epochs", "steps": "max_steps", "lora_rank": "lora_r",
    "batch_size": "per_device_train_batch_size", "lora_target": "lora_target_modules", "pref_beta": "beta",
    "target_modules": "lora_target_modules", "stage": "objective", "nproc_per_node": "num_processes",
}  # fmt: skip


def translate(draft: Draft) -> None:
    """Replace, ignore or refuse each key of another trainer, so that only longctx's and unknown keys are left."""
    axolotl.refuse_keys(draft)
    trl.translate(draft)

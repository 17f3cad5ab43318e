"""Setting LoRA up: which weights get adapters, and adding them to a model with PEFT."""

from longctx.models.lora.trainable import TrainableModel, make_trainable

__all__ = ["TrainableModel", "make_trainable"]

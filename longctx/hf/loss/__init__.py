"""The language-model loss, computed without ever holding all logits."""

"""Direct preference optimization.

losses     the loss and the metrics, as functions of the answers' log-probabilities
answers    those log-probabilities, from a model on any engine
reference  the starting model's, computed once before the first step, so that no second model is needed
objective  joins these
"""

from longctx.training.dpo.objective import DpoObjective, start_dpo
from longctx.training.dpo.reference import Reference

__all__ = ["DpoObjective", "Reference", "start_dpo"]

"""The experts' Triton kernels, for every GPU since Ampere. They are compiled for each shape of weight, and no more."""

from longctx_kernels.experts.triton.activation import activate
from longctx_kernels.experts.triton.multiply import multiply
from longctx_kernels.experts.triton.outer_products import sum_outer_products
from longctx_kernels.experts.triton.routing import combine, route
from longctx_kernels.experts.triton.settings import RANK_STEP

RANK_MULTIPLE = RANK_STEP.value

__all__ = ["RANK_MULTIPLE", "activate", "combine", "multiply", "route", "sum_outer_products"]

"""What every rank would otherwise import or probe for itself, which takes longer than any test here."""

import contextlib
import gc

import tests.without_fla

# isort: split
import longctx.training.loop  # noqa: F401
import tests.hf.models  # noqa: F401

with contextlib.suppress(ImportError):
    import deepspeed.runtime.zero.muon.muon_optimizer

    deepspeed.ops.__compatible_ops__  # noqa: B018

with contextlib.suppress(ImportError):
    from trl import DPOTrainer, GRPOTrainer, KTOTrainer, SFTTrainer  # noqa: F401

gc.freeze()  # or each rank's first collection would copy all of this

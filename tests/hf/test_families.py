"""Every causal LM family is exact or refused, as docs/models.md says."""

import pytest
import torch

import longctx
from longctx.hf.batch.context import BATCH_KEYWORD, BatchContext
from longctx.hf.batch.documents import Documents
from longctx.hf.mixers import attention_function
from longctx.models.shrink import shrink_config
from tests.hf.families import ALL_FAMILIES, tiny_family
from tests.hf.models import padded, random_documents
from tests.hf.models_page import NOT_TESTED, listed_rows, row_of
from tests.hf.walk import EXACT, TOLERANCE, in_one_process, outcomes_of

PARTS = 10


@pytest.mark.slow
@pytest.mark.parametrize("part", range(PARTS))
def test_every_family(part):
    """A family that the page lacks, or that no longer builds, need only pass the walk."""
    found = {family: row_of(outcomes)[:3] for family, outcomes in outcomes_of(ALL_FAMILIES[part::PARTS]).items()}
    tested = {family: row for family, row in found.items() if NOT_TESTED not in row}
    assert len(tested) > 0.75 * len(found)
    listed = {family: row[:3] for family, row in listed_rows().items() if NOT_TESTED not in row}
    both = tested.keys() & listed.keys()
    assert {family: tested[family] for family in both} == {family: listed[family] for family in both}


@pytest.mark.parametrize(
    "family",
    [
        "gemma4_unified_text",  # layers differ in size, and share K and V
        "mllama",  # skips layers, and get_decoder() is the whole model
        "recurrent_gemma",  # does not mask padding out of its convolution
        "deepseek_v4",
        "doge",
    ],
)
def test_telling_families(family):
    if family not in ALL_FAMILIES:
        pytest.skip("not in this transformers")
    assert row_of(in_one_process(family))[:2] == listed_rows()[family][:2]


@pytest.mark.parametrize(
    ("family", "ignored"), [("gemma2", "softcap"), ("gpt_oss", "s_aux"), ("mistral", "window"), ("llama", "documents")]
)
def test_the_walk_notices_what_attention_ignores(family, ignored, monkeypatch):
    def careless(module, query, key, value, attention_mask, **options):
        if ignored == "window":
            attention_mask.mask.window = None
        if ignored == "documents":
            positions = torch.arange(query.shape[2])[None]
            documents = Documents.find(options[BATCH_KEYWORD].documents.real, positions, None)
            options[BATCH_KEYWORD] = BatchContext(documents, positions)
        return attention_function.attend(module, query, key, value, attention_mask, **options | {ignored: None})

    monkeypatch.setattr("longctx.hf.patch.attend", careless)
    with pytest.raises(AssertionError, match="not close"):
        in_one_process(family)
    monkeypatch.undo()
    longctx.register()


@pytest.mark.parametrize(
    "family",
    [
        pytest.param(family, marks=() if family in ("gemma4_unified_text", "lfm2") else pytest.mark.slow)
        for family, row in listed_rows().items()
        if row[0] == EXACT and family in ALL_FAMILIES
    ],
)
def test_generate_gives_the_stock_logits(family):
    # Its convolution reads what attention gives at padding, which means nothing in either model.
    batch = padded(random_documents(9, 9 if family == "recurrent_gemma" else 3), "left")
    batch |= {"max_new_tokens": 4, "do_sample": False} | {"return_dict_in_generate": True, "output_logits": True}
    try:
        want = tiny_family(family).eval().generate(**batch).logits
    except Exception as error:
        pytest.skip(f"the unpatched model does not generate: {error}")
    got = longctx.patch(tiny_family(family)).eval().generate(**batch).logits
    torch.testing.assert_close(got, want, atol=TOLERANCE, rtol=TOLERANCE)


def test_a_shrunken_config_keeps_each_type_of_layers_own_sizes():
    def sizes(config):
        layers = zip(config.layer_types, config.per_layer_config, strict=True)
        return {kind: (layer.head_dim, layer.num_key_value_heads) for kind, layer in layers}

    config = tiny_family("gemma4_unified_text").config
    small = shrink_config(config)
    assert (small.num_hidden_layers, small.num_kv_shared_layers, sizes(small)) == (2, 0, sizes(config))

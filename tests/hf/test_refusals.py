"""What cannot be exact is refused by name."""

import pytest
import torch
from peft import PromptTuningConfig, get_peft_model
from transformers import masking_utils

import longctx
from tests.hf.models import BATCHES, LENGTH_DEPENDENT, VOCAB, each_alone, packed, random_documents, real, tiny_model

RECURRENT = {
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "minimax": {"layer_types": ["linear_attention", "full_attention"], "head_dim": 8},
    "qwen3_next": {
        "layer_types": ["linear_attention", "full_attention"], "head_dim": 8, "num_experts": 2,
        "num_experts_per_tok": 1, "linear_key_head_dim": 8, "linear_value_head_dim": 8,
    },
    "falcon_h1": {"mamba_d_ssm": 32, "mamba_n_heads": 4, "mamba_d_state": 4, "mamba_chunk_size": 8},
}  # fmt: skip


@pytest.fixture(params=["patch", "register"])
def build(request):
    def build(family="llama", **changes):
        longctx.register()
        if request.param == "patch":
            return longctx.patch(tiny_model(family, **changes))
        return tiny_model(family, "longctx", **changes)

    return build


@pytest.fixture
def tokens():
    return random_documents(8)[0][None]


@pytest.mark.parametrize("family", RECURRENT)
def test_recurrent_layers_under_packing_need_the_whole_patch(family, tokens):
    longctx.register()
    model = tiny_model(family, "longctx", **RECURRENT[family]).eval()
    with pytest.raises(NotImplementedError, match=r"recurrent.*use longctx.patch"):
        model(**packed(random_documents(5, 6)))
    stock = tiny_model(family, **RECURRENT[family]).eval()
    torch.testing.assert_close(model(tokens).logits, stock(tokens).logits, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("arguments", "name"),
    [
        ({"attention_mask": torch.zeros(1, 1, 8, 8)}, "4D"),
        ({"attention_mask": torch.ones(2, 8)}, "attention_mask"),
        ({"output_attentions": True}, "output_attentions"),
        ({"position_bias": torch.zeros(1)}, "position_bias"),
        ({"is_causal": False}, "bidirectional"),
        ({"cu_seq_lens_q": torch.tensor([0, 4, 7])}, "cu_seq_lens_q"),
        ({"cu_seq_lens_q": torch.tensor([0, 4, 9])}, "cu_seq_lens_q"),
        ({"cu_seq_lens_q": torch.tensor([0, 4, 8]), "cu_seq_lens_k": torch.tensor([0, 3, 8])}, "cu_seq_lens_k"),
    ],
)
def test_arguments(build, tokens, arguments, name):
    with pytest.raises((NotImplementedError, ValueError), match=name):
        build()(tokens, **arguments)


@pytest.mark.parametrize("kind", ["or_mask_function", "and_mask_function"])
def test_a_mask_function(build, kind):
    def every_other(batch, head, query, key):
        return key % 2 == 0

    with pytest.raises(NotImplementedError, match="every_other"):
        masking_utils.create_causal_mask(build().config, torch.zeros(1, 8, 32), None, None, **{kind: every_other})


def test_attention_dropout_in_fp8(tokens):
    model = longctx.patch(tiny_model(attention_dropout=0.1), fp8_attention=True)
    with pytest.raises(NotImplementedError, match="dropout"):
        model.train()(tokens)
    assert model.eval()(tokens).logits.isfinite().all()


def test_images(build, tokens):
    tokens[0, 2:6] = VOCAB - 1
    with pytest.raises(NotImplementedError, match="images"):
        build("gemma3_multimodal")(tokens, pixel_values=torch.zeros(1, 3, 8, 8))
    with pytest.raises(NotImplementedError, match="images"):
        build("gemma3_multimodal")(tokens, token_type_ids=(tokens == VOCAB - 1).long())


def test_a_model_with_attention_of_its_own(build, tokens):
    with pytest.raises(NotImplementedError, match="attention interface"):
        build("bloom")(tokens)


@pytest.mark.parametrize("family", LENGTH_DEPENDENT)
def test_length_dependent_rope_under_packing_needs_patch(family):
    longctx.register()
    with pytest.raises(NotImplementedError, match=r"longctx\.patch"):
        tiny_model(family, "longctx")(**packed(random_documents(5, 20)))


@pytest.mark.parametrize("form", ["left", "cu_seq_lens"])
def test_absolute_positions_need_position_ids_or_patch(form):
    longctx.register()
    documents = random_documents(5, 8)
    batch = BATCHES[form](documents)
    with pytest.raises(NotImplementedError, match="absolute positions"):
        tiny_model("gpt2", "longctx").eval()(**batch)
    got = longctx.patch(tiny_model("gpt2")).eval()(**batch).logits[real(batch)]
    torch.testing.assert_close(got, each_alone(tiny_model("gpt2").eval(), documents)[0])


def test_a_loss_function_of_the_users_own(tokens):
    model = longctx.patch(tiny_model())
    model.loss_function = lambda logits, *_, **__: logits.sum()
    with pytest.raises(NotImplementedError, match="loss_function"):
        model(tokens, labels=tokens)
    output = model(tokens, labels=tokens, return_logits=True)
    assert output.loss == output.logits.sum()


def test_prompt_tuning_under_packing():
    model = get_peft_model(tiny_model(), PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3))
    with pytest.raises(NotImplementedError, match="virtual tokens"):
        longctx.patch(model)(**packed(random_documents(5, 6)))


def test_another_attention_set_after_patching(tokens):
    model = longctx.patch(tiny_model())
    model.set_attn_implementation("sdpa")
    with pytest.raises(ValueError, match="now asks for sdpa"):
        model(tokens)


def test_things_that_are_no_model():
    with pytest.raises(ValueError, match="Linear"):
        longctx.patch(torch.nn.Linear(1, 1))

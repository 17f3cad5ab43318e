"""Tiny models of each family, and the oracle: the unpatched model on each document alone."""

import copy
import itertools

import torch
from transformers import AutoConfig, AutoModelForCausalLM

import tests.without_fla  # noqa: F401

VOCAB = 97
TINY = {
    "vocab_size": VOCAB, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2,
    "num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 256,
    "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "initializer_range": 0.15,
}  # fmt: skip
MIXED = {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}
LONGROPE = {
    "rope_type": "longrope", "rope_theta": 1e4, "original_max_position_embeddings": 12,
    "short_factor": [1.0, 1.1, 1.2, 1.3], "long_factor": [2.0, 3.0, 4.0, 5.0],
}  # fmt: skip
LATENT = {
    "qk_nope_head_dim": 16, "qk_rope_head_dim": 8, "v_head_dim": 16, "q_lora_rank": 12, "kv_lora_rank": 12,
    "num_key_value_heads": 4, "first_k_dense_replace": 1, "n_routed_experts": 4, "num_experts_per_tok": 2,
    "n_group": 2, "topk_group": 1, "moe_intermediate_size": 16,
}  # fmt: skip
GEMMA_4 = {
    "head_dim": 8, "global_head_dim": 16, "attention_k_eq_v": True, "num_global_key_value_heads": 1,
    "hidden_size_per_layer_input": 0, "final_logit_softcapping": 2.0, **MIXED,
}  # fmt: skip
FAMILIES = {
    "llama": ("llama", {}),
    "mistral": ("mistral", {"sliding_window": 5}),
    "qwen2": ("qwen2", {"use_sliding_window": True, "tie_word_embeddings": True, **MIXED}),
    "qwen3": ("qwen3", {"head_dim": 16}),
    "qwen3_moe": ("qwen3_moe", {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}),
    "phi3": ("phi3", {"partial_rotary_factor": 0.5}),
    "gemma3": ("gemma3_text", {"head_dim": 16, "final_logit_softcapping": 2.0, **MIXED}),
    "gemma3_multimodal": ("gemma3", {"head_dim": 16, **MIXED}),
    "gemma4": ("gemma4_text", GEMMA_4),
    "gemma2": ("gemma2", {"head_dim": 16, "attn_logit_softcapping": 0.5, "final_logit_softcapping": 2.0, **MIXED}),
    "gpt_oss": ("gpt_oss", {"head_dim": 16, "num_local_experts": 4, "num_experts_per_tok": 2, **MIXED}),
    "deepseek_v3": ("deepseek_v3", LATENT),
    "granite": ("granite", {"logits_scaling": 3.0}),
    "cohere": ("cohere", {"logit_scale": 0.5}),
}
LENGTH_DEPENDENT = {
    "longrope": ("phi3", {"rope_parameters": LONGROPE, "original_max_position_embeddings": 12}),
    "dynamic": (
        "llama",
        {"rope_parameters": {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 1e4}, "max_position_embeddings": 12},
    ),
}


def tiny_config(family="llama", **changes):
    model_type, settings = (FAMILIES | LENGTH_DEPENDENT).get(family, (family, {}))
    settings = copy.deepcopy(TINY | settings | changes)
    if model_type == "gemma3":
        vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
        vision |= {"image_size": 8, "patch_size": 4}
        settings = {"text_config": settings, "vision_config": vision, "mm_tokens_per_image": 4}
        settings["image_token_index"] = VOCAB - 1
    return AutoConfig.for_model(model_type, **settings)


def tiny_model(family="llama", implementation="eager", **changes):
    """The same weights for the same arguments. Norms and biases are random too, so that none can hide."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(1)
        model = AutoModelForCausalLM.from_config(tiny_config(family, **changes), attn_implementation=implementation)
        for parameter in model.parameters():
            if parameter.ndim == 1:
                parameter.data += 0.2 * torch.randn_like(parameter)
        for name, buffer in model.named_buffers():
            if name.endswith("layer_scalar"):
                buffer.uniform_(0.5, 1.5)
    return model


def random_documents(*lengths):
    return [torch.randint(3, VOCAB - 1, (length,)) for length in lengths]


def each_alone(model, documents):
    """Logits of all the documents end to end, the mean loss over their targets, and its gradients."""
    logits = []
    for document in documents:
        with torch.no_grad():  # dynamic RoPE remembers the longest input until it sees a short one
            model(input_ids=document[None, :1])
        logits.append(model(input_ids=document[None]).logits[0].float())
    predictions, targets = torch.cat([rows[:-1] for rows in logits]), torch.cat([d[1:] for d in documents])
    loss = torch.nn.functional.cross_entropy(predictions, targets)
    return torch.cat(logits).detach(), loss.detach(), gradients(model, loss)


def gradients(model, loss):
    model.zero_grad()
    loss.backward()
    return {name: p.grad.clone() for name, p in model.named_parameters() if p.grad is not None}


def assert_same_gradients(got, want, tolerance=2e-5):
    assert got.keys() == want.keys()
    assert want
    scale = max(gradient.norm() for gradient in want.values())
    for name in want:
        assert (got[name] - want[name]).norm() <= tolerance * (want[name].norm() + 1e-2 * scale), name


def packed(documents):
    positions = torch.cat([torch.arange(len(document), device=document.device) for document in documents])
    return {"input_ids": torch.cat(documents)[None], "position_ids": positions[None]}


def padded(documents, side):
    def pad(rows):
        return torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_side=side)

    return {"input_ids": pad(documents), "attention_mask": pad([torch.ones_like(d) for d in documents])}


def by_cu_seq_lens(documents):
    cu = torch.tensor([0, *itertools.accumulate(map(len, documents))], dtype=torch.int32)
    return {"input_ids": torch.cat(documents)[None], "cu_seq_lens_q": cu, "cu_seq_lens_k": cu.clone()}


def with_gaps(documents):
    """Packed, with two padding tokens after every fourth token."""
    batch = packed(documents)
    count = batch["input_ids"].shape[1]
    places = torch.arange(count) + torch.arange(count) // 4 * 2
    batch["attention_mask"] = torch.ones_like(batch["input_ids"])
    return {name: t.new_zeros(1, places[-1] + 2).index_copy(1, places, t) for name, t in batch.items()}


def packed_rows(documents):
    rows = [packed(documents[:2]), packed(documents[2:])]
    batch = padded([row["input_ids"][0] for row in rows], "right")
    return batch | {"position_ids": padded([row["position_ids"][0] for row in rows], "right")["input_ids"]}


BATCHES = {
    "left": lambda documents: padded(documents, "left"),
    "right": lambda documents: padded(documents, "right"),
    "position_ids": packed,
    "ones_mask": lambda documents: packed(documents) | {"attention_mask": torch.ones(1, sum(map(len, documents)))},
    "use_cache": lambda documents: packed(documents) | {"use_cache": True},
    "cu_seq_lens": by_cu_seq_lens,
    "gaps": with_gaps,
    "packed_rows": packed_rows,
}


def real(batch):
    return batch.get("attention_mask", torch.ones_like(batch["input_ids"])).bool()


def branched(*trees):
    """One packed row, and the whole documents that it stands for. A tree is a trunk's length and (fork, length)s."""
    ids, positions, starts, documents, owned = [], [], [], [], []
    for length, *branches in trees:
        (trunk,) = random_documents(length)
        for fork, own in [(0, trunk), *((fork, random_documents(count)[0]) for fork, count in branches)]:
            ids.append(own)
            positions.append(fork + torch.arange(len(own)))
            starts.append((torch.arange(len(own)) == 0) & (fork > 0))
            documents.append(torch.cat([trunk[:fork], own]))
            owned.append(fork)
    batch = {"input_ids": ids, "position_ids": positions, "branch_starts": starts}
    return {name: torch.cat(parts)[None] for name, parts in batch.items()}, list(zip(documents, owned, strict=True))


def each_path_alone(model, paths):
    """As `each_alone`, for the tokens of each document from its fork on."""
    logits = [model(input_ids=document[None], use_cache=False).logits[0, fork:].float() for document, fork in paths]
    targets = torch.cat([document[fork + 1 :] for document, fork in paths])
    loss = torch.nn.functional.cross_entropy(torch.cat([rows[:-1] for rows in logits]), targets)
    return torch.cat(logits).detach(), loss.detach(), gradients(model, loss)


def with_shared_prefixes():
    """Two groups under one system prompt, with a repeat, a document that only starts another, and a stranger."""
    system, first, second, *ends = random_documents(9, 20, 14, 5, 1, 7, 3, 6, 11)
    a, b = torch.cat([system, first]), torch.cat([system, second])
    documents = [
        (a, ends[0]),
        (b, ends[1]),
        (a[:24], ends[2]),
        (ends[5],),
        (b, ends[3]),
        (a, ends[0]),
        (a,),
        (b, ends[4]),
    ]
    return [torch.cat(parts) for parts in documents]


def assert_same_step(loss, found, want, expected, tolerance=2e-4):
    torch.testing.assert_close(loss, want)
    # An expert that no real token chose has no gradient, or one of zeros.
    zeros = {name: torch.zeros_like(gradient) for name, gradient in (found | expected).items()}
    assert_same_gradients(zeros | found, zeros | expected, tolerance)


def assert_exact(model, batch, alone, **in_evaluation):
    """The batch's logits, loss and gradients are those that `each_alone` gave."""
    logits, loss, expected = alone
    with torch.no_grad():
        got = model.eval()(**batch, **in_evaluation).logits[real(batch)]
    torch.testing.assert_close(got, logits, atol=2e-4, rtol=2e-4)
    got = model.train()(**batch, labels=batch["input_ids"]).loss
    assert_same_step(got, gradients(model, got), loss, expected)

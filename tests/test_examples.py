"""The programs in examples/ run as a user starts them, and give what stock PyTorch and transformers give."""

import contextlib
import os
import re
import runpy
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from tests.hf.models import assert_same_gradients, each_alone, tiny_model
from tests.parallel.ranks import in_processes
from tests.probes import attention_forwards
from tests.tokenizer import character_tokenizer
from tests.training.runs import save_model, train, weights_moved, write_rows

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="on a GPU the examples compute in bfloat16")

EXAMPLES = Path(__file__).parents[1] / "examples"
TEXTS = [
    "A short one.\n",
    "def wrap(text, width):\n    return text[:width]\n" * 2,
    "The third is of middling length.\n",
]
MAX_LENGTH, LEARNING_RATE = 48, 1e-3  # the second text is longer


def run_example(name, *arguments):
    with mock.patch.object(sys, "argv", [name, *map(str, arguments)]):
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")


def run_example_as_rank(rank, ranks, port, log, *command):
    """Run an example in the environment that torchrun gives a rank. The store at `port` is the test's."""
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(ranks), LOCAL_WORLD_SIZE=str(ranks))
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), TORCHELASTIC_USE_AGENT_STORE="True", CI="1")
    torch.set_num_threads(1)
    with (
        mock.patch("longctx_kernels.runtime.INTERPRETED", False),
        log.open("a") as file,
        contextlib.redirect_stdout(file),
    ):
        run_example(*command)


@pytest.fixture(autouse=True)
def _no_telemetry(monkeypatch):
    monkeypatch.setenv("CI", "1")  # or TRL reports each trainer to the Hub


@pytest.fixture
def model(tmp_path):
    return save_model(tmp_path / "model")


@pytest.fixture
def training_arguments(tmp_path, model):
    files = [tmp_path / f"{number}.txt" for number in range(len(TEXTS))]
    for file, text in zip(files, TEXTS, strict=True):
        file.write_text(text)
    settings = ["--max_length", MAX_LENGTH, "--max_steps", 2, "--learning_rate", LEARNING_RATE]
    return [model, "--files", *files, *settings, "--output_dir", tmp_path / "out"]


def assert_trained_as_stock(folder, losses, batches):
    """The oracle is the unpatched model on each document alone. `batches` holds each step's texts."""
    stock, tokenizer, stock_losses = tiny_model(), character_tokenizer(), []
    optimizer = torch.optim.AdamW(stock.parameters(), LEARNING_RATE, weight_decay=0.0)
    for texts in batches:
        _, loss, _ = each_alone(stock, [torch.tensor(tokenizer.encode(text)[:MAX_LENGTH]) for text in texts])
        torch.nn.utils.clip_grad_norm_(stock.parameters(), 1.0)
        optimizer.step()
        stock_losses.append(loss.item())
    assert list(map(float, losses)) == pytest.approx(stock_losses, abs=1e-3)  # as printed
    trained = AutoModelForCausalLM.from_pretrained(folder)
    assert_same_gradients(weights_moved(tiny_model(), trained), weights_moved(tiny_model(), stock), tolerance=2e-3)


def test_hf_trainer(tmp_path, training_arguments, capsys):
    run_example("hf_trainer.py", *training_arguments)
    losses = re.findall(r"'loss': '?([\d.]+)", capsys.readouterr().out)
    assert_trained_as_stock(tmp_path / "out", losses, [TEXTS, TEXTS])


@pytest.mark.parametrize(
    ("ranks", "batches"),
    [(2, [TEXTS[:1], TEXTS[1:2]]), pytest.param(4, [TEXTS[:2], [TEXTS[2], TEXTS[0]]], marks=pytest.mark.slow)],
)
def test_sequence_parallel(tmp_path, training_arguments, ranks, batches):
    store, log = dist.TCPStore("127.0.0.1", 0, is_master=True), tmp_path / "log"
    in_processes(ranks, run_example_as_rank, ranks, store.port, log, "sequence_parallel.py", *training_arguments)
    assert_trained_as_stock(tmp_path / "out", re.findall(r"loss ([\d.]+)", log.read_text()), batches)


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", ["trl_sft.py", "trl_dpo.py", "trl_grpo.py"])
def test_trl(tmp_path, model, name, ranks):
    """The oracle is the same program without its one line of longctx."""
    pytest.importorskip("trl")
    pairs = [{"prompt": text, "chosen": " yes", "rejected": " no, not at all"} for text in TEXTS]
    rows = {
        "trl_sft.py": [{"text": text} for text in TEXTS * 2],
        "trl_dpo.py": pairs,
        "trl_grpo.py": [{"prompt": text, "answer": "the quick brown fox jumps"} for text in TEXTS],
    }[name]
    command = name, model, "--dataset", write_rows(tmp_path / "rows.jsonl", rows), "--max_steps", 2
    command += ("--max_length", 128) if name == "trl_sft.py" else ()

    def weights(run):
        (file,) = (tmp_path / run).glob("*model.safetensors")
        return load_file(file)

    with mock.patch("longctx.patch_trainer"):
        run_example(*command, "--output_dir", tmp_path / "start", "--learning_rate", 0)
        run_example(*command, "--output_dir", tmp_path / "stock", "--learning_rate", LEARNING_RATE)
    command += "--output_dir", tmp_path / "patched", "--learning_rate", LEARNING_RATE, "--sequence_parallel_size", ranks
    if ranks == 1:
        with attention_forwards() as forwards:
            run_example(*command)
        assert forwards
    else:
        store = dist.TCPStore("127.0.0.1", 0, is_master=True)
        in_processes(ranks, run_example_as_rank, ranks, store.port, tmp_path / "log", *command)
    start = weights("start")
    got, want = ({key: weight - start[key] for key, weight in weights(run).items()} for run in ("patched", "stock"))
    assert any(moved.any() for moved in want.values())
    assert_same_gradients(got, want, tolerance=5e-3)


@pytest.mark.parametrize("window", [None, 5])
def test_packed_attention(model, window, capsys):
    lengths = [30, 1, 17]
    torch.manual_seed(0)
    run_example("packed_attention.py", model, "--lengths", *lengths, *(["--window", window] if window else []))
    norms = re.findall(r"norm ([\d.]+)", capsys.readouterr().out)

    torch.manual_seed(0)
    inputs = [torch.randn(sum(lengths), heads, 8).double().requires_grad_() for heads in (4, 2, 2)]
    outputs = []
    for q, k, v in zip(*(tensor.transpose(0, 1).split(lengths, 1) for tensor in inputs), strict=True):
        visible = torch.ones(q.shape[1], q.shape[1], dtype=torch.bool).tril().triu(1 - (window or q.shape[1]))
        outputs.append(torch.nn.functional.scaled_dot_product_attention(q, k, v, visible, enable_gqa=True))
    gradients = torch.autograd.grad(sum(out.square().sum() for out in outputs), inputs)
    assert list(map(float, norms)) == pytest.approx([t.norm().item() for t in (*outputs, *gradients)], rel=1e-4)


def test_generate_with_adapter(tmp_path, model, capsys):
    def continued_by(folder):
        tokenizer = character_tokenizer()
        inputs = tokenizer("def ", return_tensors="pt")
        (tokens,) = AutoModelForCausalLM.from_pretrained(folder).generate(**inputs, max_new_tokens=12, do_sample=False)
        return tokenizer.decode(tokens, skip_special_tokens=True) + "\n"

    (data := tmp_path / "data.txt").write_text(TEXTS[0])
    lora = {"lora_r": 2, "learning_rate": 0.05, "max_steps": 2, "rope_type": "linear", "rope_factor": 4}
    train(tmp_path / "run", model_name_or_path=model, dataset=data, **lora)
    capsys.readouterr()
    run_example("generate_with_adapter.py", tmp_path / "run/adapter", "--prompt", "def ", "--max_new_tokens", 12)
    assert capsys.readouterr().out == continued_by(tmp_path / "run/final") != continued_by(model)

"""Needle retrieval: a number is hidden in a long text, and the model must repeat it at the end.

A model that can generate writes its answer. Otherwise one forward pass scores a sample: if each token of the answer is
the model's first choice after the ones before it, greedy decoding would have written exactly that answer.
"""

import functools
import itertools
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from transformers import PreTrainedTokenizerBase

from longctx.config import Recipe
from longctx.data.documents import Document
from longctx.data.steps import FILLER, Step, micro_batch
from longctx.data.tokenizing import Passage, TextEncoder
from longctx.errors import UserError
from longctx.eval.scorer import Generate, Scorer
from longctx_kernels.layers.cross_entropy import IGNORE
from longctx_kernels.runtime import say_once

_NAMES = (
    "amber", "basalt", "cedar", "dune", "ember", "fjord", "garnet", "heron",
    "indigo", "juniper", "kestrel", "lagoon", "meadow", "nectar", "orchid", "pebble",
)  # fmt: skip
_QUESTION = "\nThe secret number of the {} is"
_LONGEST_ANSWER = 16  # tokens, for a space and seven digits


class Cell(NamedTuple):
    length: int
    depth: float  # how far into the text the needle that is asked for lies
    keys: int  # needles in the text, each with another name


class Needles:
    """The needle texts of a recipe: `needle_samples` for each cell of a grid of lengths, depths and keys."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, recipe: Recipe) -> None:
        self._decode = tokenizer.decode
        self._text_encoder, self._seed, self._samples = TextEncoder(tokenizer), recipe.seed, recipe.needle_samples
        lengths = recipe.needle_lengths or [max(recipe.max_length // part, 1) for part in (8, 4, 2, 1)]
        self.cells = []
        for length, keys in itertools.product(sorted(set(lengths)), sorted(set(recipe.needle_keys))):
            if length >= self._least_length(keys):
                self.cells += [Cell(length, depth, keys) for depth in sorted(set(recipe.needle_depths))]
            elif recipe.needle_lengths:
                raise UserError(f"needle_lengths: {keys} needles need {self._least_length(keys)} tokens, not {length}")
            else:
                say_once("needle retrieval leaves out the lengths that are too short for its needles")

    def accuracies(self, scorer: Scorer, generate: Generate | None = None) -> list[dict[str, Any]]:
        """Return each cell with the share of its needles that the model found, as JSON."""
        samples = list(itertools.product(self.cells, range(self._samples)))
        answers = None if generate is None else self._generate_answers(samples, scorer, generate)
        found = self._score_answers(samples, scorer) if answers is None else (answers[:, 0] == answers[:, 1]).all(1)
        accuracies = found.view(-1, self._samples).double().mean(1).tolist()
        cells: list[dict[str, Any]] = [
            cell._asdict() | {"samples": self._samples, "accuracy": accuracy}
            for cell, accuracy in zip(self.cells, accuracies, strict=True)
        ]
        for number, pair in enumerate(() if answers is None else answers):
            expected, written = (self._decode(tokens[tokens > 0] - 1) for tokens in pair)
            cells[number // self._samples].setdefault("answers", []).append({"expected": expected, "written": written})
        return cells

    def _generate_answers(
        self, samples: list[tuple[Cell, int]], scorer: Scorer, generate: Generate
    ) -> torch.Tensor | None:
        """Return the expected and the generated tokens as [samples, 2, tokens], or None if a KV cache does not fit.

        Each ID is raised by one, so that zero can pad them and the ranks' results can be summed.
        """
        group, groups = scorer.data_rank, scorer.data_size
        answers, fits = torch.zeros(len(samples), 2, _LONGEST_ANSWER, dtype=torch.int64), True
        for first in range(0, len(samples), groups):
            if (number := first + group) < len(samples):
                document = self.document(*samples[number])
                prompt, expected = torch.tensor(document.input_ids).long().tensor_split([-document.targets])
                if fits := (written := generate(prompt, len(expected))) is not None:
                    answers[number, :, : len(expected)] = torch.stack([expected, cast(torch.Tensor, written)]) + 1
            if scorer.all_reduce(torch.tensor(int(not fits))):
                say_once("a KV cache does not fit, so needles are scored without generating; the accuracy is the same")
                return None
        return scorer.all_reduce(answers)

    def _score_answers(self, samples: list[tuple[Cell, int]], scorer: Scorer) -> torch.Tensor:
        """Return for each sample whether every token of its answer was the model's first choice."""
        group, groups = scorer.data_rank, scorer.data_size
        misses = torch.zeros(len(samples), dtype=torch.int64)
        for first in range(0, len(samples), groups):
            documents = [self.document(*sample) for sample in samples[first : first + groups]]
            local = documents[group : group + 1]
            lengths = np.array([len(document.input_ids) for document in documents])
            targets = sum(document.targets for document in documents)
            step = Step(0, [micro_batch(local or [FILLER], packing=True)], lengths[:0], lengths, targets, 0)
            misses[first + group : first + group + len(local)] = int(scorer.score(step).missed.sum())
        return scorer.all_reduce(misses) == 0

    def document(self, cell: Cell, sample: int) -> Document:
        """Return a text of exactly `cell.length` tokens, of which the answer's are the targets."""
        rng = np.random.default_rng([self._seed, cell.length, round(cell.depth * 1000), cell.keys, sample])
        names = rng.choice(_NAMES, cell.keys, replace=False)
        numbers = 10**6 + rng.choice(9 * 10**6, cell.keys, replace=False)
        facts = [f"{_QUESTION.format(name)} {number}" for name, number in zip(names, numbers, strict=True)]
        needles = self._text_encoder.plain([f"{fact}.\n" for fact in facts])
        question = Passage(facts[0], [(facts[0].rindex(" "), len(facts[0]))])
        ((ending, is_answer),) = self._text_encoder.with_targets([question])
        opening, _ = self._text_encoder.frame(ending)

        room = cell.length - sum(map(len, (opening, *needles, ending)))
        hay = self._haystack.take(rng.integers(len(self._haystack)) + np.arange(room), mode="wrap")
        places = [round(cell.depth * room), *rng.integers(room + 1, size=cell.keys - 1)]
        text = np.insert(hay, np.repeat(places, list(map(len, needles))), np.concatenate(needles))
        ids = np.concatenate([opening, text, ending])
        return Document(ids, np.where(np.pad(is_answer, (len(ids) - len(ending), 0)), ids, IGNORE))

    @functools.cached_property
    def _haystack(self) -> np.ndarray:
        """Python's language reference: long, real prose that every installation has."""
        from pydoc_data.topics import topics

        return self._text_encoder.plain([" ".join(" ".join(topics.values()).split())])[0]

    def _least_length(self, keys: int) -> int:
        """Return the tokens that so many needles and the question can take."""
        facts = self._text_encoder.plain([f"{_QUESTION.format(name)} 9876543.\n" for name in _NAMES])
        return (keys + 1) * (max(map(len, facts)) + 7)  # another number may take a token for each digit

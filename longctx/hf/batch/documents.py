"""Where the documents of a batch begin and end, and what follows from that for positions and labels."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from longctx_kernels.layers.cross_entropy import IGNORE
from longctx_kernels.runtime import require


class Documents(NamedTuple):
    """The documents of a batch, as tensors of [batch, tokens]. A branch counts as one, but for its `forks`."""

    real: Tensor  # not padding
    begins: Tensor  # the first real token of a document, or of a row
    forks: Tensor | None = None  # at a branch's first token, how many of its trunk's it continues; elsewhere 0

    @staticmethod
    def find(
        real: Tensor, position_ids: Tensor | None, cu_seq_lens: Tensor | None, seq_idx: Tensor | None = None
    ) -> Documents:
        """Find the documents by `cu_seq_lens` if given; otherwise one begins where a position does not step by one.

        One also begins wherever `seq_idx` changes.
        """
        if real.shape[1] == 1 and cu_seq_lens is None:  # a decoding step, which these many small kernels would slow
            return Documents(real, real)
        index = _columns(real)
        previous = functional.pad(index.where(real, -1).cummax(1).values[:, :-1], (1, 0), value=-1)

        def step(values: Tensor) -> Tensor:
            return values - values.gather(1, previous.clamp(min=0))

        begins = previous < 0
        if cu_seq_lens is not None:
            begins |= step(_sequence_numbers(real, cu_seq_lens.to(real.device))) != 0
        elif position_ids is not None:
            advance = step(text_positions(position_ids).to(real.device).expand(real.shape))
            # Across padding inside a row, positions may count the padding or skip it.
            begins |= (advance != 1) & (advance != index - previous)
        if seq_idx is not None:
            begins |= step(seq_idx.to(real.device).expand(real.shape)) != 0
        return Documents(real, begins & real)

    @staticmethod
    def of_shard(real: Tensor) -> Documents:
        """Return the documents of one rank's part. Only its `Shard` knows where they begin."""
        return Documents(real, ~real)

    def branching(self, branch_starts: Tensor | None, position_ids: Tensor | None) -> Documents:
        """Return these documents with branches. A branch's first position says where it leaves its trunk."""
        if branch_starts is None:
            return self
        if position_ids is None or branch_starts.shape != self.real.shape:
            raise ValueError(f"branch_starts must be {list(self.real.shape)}, as the input is, and needs position_ids")
        starts = branch_starts.to(self.real.device, torch.bool) & self.real
        positions = text_positions(position_ids).to(self.real.device).expand(self.real.shape)
        trunk = _columns(self.real).where(self.begins & ~starts, -1).cummax(1).values
        forks = positions - positions.gather(1, trunk.clamp(min=0))
        forks = forks.where((forks > 0) & (trunk >= 0), -1)  # which `Segments` refuses, once it is on the host
        return Documents(self.real, self.begins | starts, forks * starts)

    def to(self, device: torch.device) -> Documents:
        return Documents(
            self.real.to(device), self.begins.to(device), None if self.forks is None else self.forks.to(device)
        )

    def end_to_end(self) -> Documents:
        """Return the real tokens as one row."""
        real, begins = self.real[self.real][None], self.begins[self.real][None]
        return Documents(real, begins, None if self.forks is None else self.forks[self.real][None])

    def is_packed(self) -> bool:
        """Return whether any row holds several documents. Waits for the device."""
        return bool((self.begins.sum(1) > 1).any())

    def positions(self) -> Tensor:
        """Return each token's distance from the start of its document."""
        index = _columns(self.real)
        return index - index.where(self.begins, 0).cummax(1).values

    def offsets(self) -> Tensor:
        """Return how many real tokens of its document come before each token. A branch's include its trunk's."""
        counts = self.real.cumsum(1)
        at_begin = counts if self.forks is None else counts - self.forks
        begin = _columns(self.real).where(self.begins, 0).cummax(1).values
        return counts - at_begin.gather(1, begin)

    def lengths(self, position_ids: Tensor) -> Tensor:
        """Return for each token its document's last position plus one, and 0 for padding."""
        document = self.begins.cumsum(1)
        ends = (text_positions(position_ids).to(self.real.device) + 1) * self.real
        longest = ends.new_zeros(len(ends), ends.shape[1] + 1).scatter_reduce(1, document, ends, "amax")
        return longest.gather(1, document) * self.real

    def targets_from(
        self, labels: Tensor | None, shift_labels: Tensor | None, input_ids: Tensor | None
    ) -> Tensor | None:
        """Return what each token predicts, or None without either kind of label.

        From `labels`, that is the label of its document's next token. `shift_labels` are taken as given, except where
        one is the next document's first token.
        """
        given = labels if shift_labels is None else shift_labels
        if given is None:
            return None
        if given.shape != self.real.shape:
            raise ValueError(f"the labels are {list(given.shape)}, but the input is {list(self.real.shape)}")
        given = given.to(self.real.device, torch.int64)
        if shift_labels is None:
            return self._of_next_token(given.masked_fill(self.begins, IGNORE))
        if input_ids is not None:
            firsts = self.begins if self.forks is None else self.begins & (self.forks == 0)
            given = given.masked_fill(given == self._of_next_token(input_ids.masked_fill(~firsts, IGNORE)), IGNORE)
        return given.masked_fill(~self.real, IGNORE)

    def _of_next_token(self, values: Tensor) -> Tensor:
        """Return `values` at each real token's next real token, and IGNORE where there is none."""
        end = self.real.shape[1]
        from_here = _columns(self.real).where(self.real, end).flip(1).cummin(1).values.flip(1)
        following = functional.pad(from_here[:, 1:], (0, 1), value=end)
        return functional.pad(values, (0, 1), value=IGNORE).gather(1, following).masked_fill(~self.real, IGNORE)


def text_positions(position_ids: Tensor) -> Tensor:
    """Return whole positions, [batch or 1, tokens]. Multimodal RoPE has several axes, which agree on text."""
    return (position_ids[0] if position_ids.ndim == 3 else torch.atleast_2d(position_ids)).long()


def _columns(rows: Tensor) -> Tensor:
    return torch.arange(rows.shape[1], device=rows.device).expand(rows.shape)


def _sequence_numbers(real: Tensor, cu_seq_lens: Tensor) -> Tensor:
    cu = cu_seq_lens.flatten().long()
    valid = (cu[0] == 0) & (cu.diff() >= 0).all() & ((cu[-1] == real.numel()) | (cu[-1] == real.sum()))
    require(valid, f"cu_seq_lens_q must start at 0, never decrease, and end at the batch's {real.numel()} tokens")
    flat = real.flatten()
    # Lengths that add up to the real tokens count only those, as flash_attn's do.
    offsets = torch.where(cu[-1] == flat.sum(), flat.cumsum(0) - 1, torch.arange(len(flat), device=flat.device))
    return torch.searchsorted(cu, offsets, right=True).view(real.shape)


def check_cu_seq_lens(of_queries: Tensor | None, of_keys: Tensor | None) -> None:
    """Raise unless queries and keys have the same documents."""
    if of_keys is None or of_keys is of_queries:
        return
    message = "cu_seq_lens_k must equal cu_seq_lens_q"
    if of_queries is None or of_queries.shape != of_keys.shape:
        raise ValueError(message)
    require((of_queries == of_keys).all(), message)

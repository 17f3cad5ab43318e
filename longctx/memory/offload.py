"""Offloading activations to pinned host memory, with the copies hidden behind compute."""

import contextlib
import functools
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from longctx.errors import UserError
from longctx.memory.capacity import GIB, own_host_room

# PyTorch rounds a pinned allocation up to a power of two, so tensors are cut into pages that already are one.
PAGE_BYTES = 2**24


def unfilled_bytes(sizes: Iterable[int]) -> int:
    """Return the bytes that tensors of these sizes leave unused in their last pages, which no two share."""
    return sum(-size % PAGE_BYTES for size in sizes)


class HostPool:
    """One device's pinned pages and copy stream. Pinning is slow, so pages are never given back.

    All copies share the one stream, which makes it safe to reuse a page at once.
    """

    def __init__(self, device: torch.device) -> None:
        self.stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self.free_pages: list[Tensor] = []
        self.total_bytes, self.limit = 0, own_host_room()

    def take_page(self) -> Tensor:
        if self.free_pages:
            return self.free_pages.pop()
        if self.total_bytes + PAGE_BYTES > self.limit:  # the system would kill the process without a word
            raise UserError(
                f"offloaded activations need more than this process's {self.limit / GIB:.1f} GiB of host memory; "
                "use fewer tokens in a pass, or leave offload_activations unset"
            )
        self.total_bytes += PAGE_BYTES
        return torch.empty(PAGE_BYTES, dtype=torch.uint8, device="cpu", pin_memory=self.stream is not None)

    @contextlib.contextmanager
    def copying(self) -> Iterator[None]:
        """Enter the copy stream. Copies made inside start once the compute queued so far is done."""
        if self.stream is None:
            yield
            return
        self.stream.wait_stream(torch.cuda.current_stream(self.stream.device))
        with torch.cuda.stream(self.stream):
            yield


@functools.cache
def host_pool(device: torch.device) -> HostPool:
    return HostPool(device)


class OffloadedTensor:
    """A tensor on the host. Its device memory is held only while a copy is under way."""

    def __init__(self, tensor: Tensor) -> None:
        self._pages: list[Tensor] = []
        self._copied: torch.cuda.Event | None = None
        self._pool = host_pool(tensor.device)
        self._form = tensor.shape, tensor.dtype, tensor.device
        self._on_device: Tensor | None = tensor.detach().contiguous()
        pieces = _pieces(self._on_device)
        self._pages = [self._pool.take_page() for _ in pieces]
        self._copy([(page[: len(piece)], piece) for page, piece in zip(self._pages, pieces, strict=True)])

    def leave_device(self) -> None:
        """Drop the device's copy. Compute first waits for the transfer under way, so the memory can be reused."""
        if self._copied is not None:
            torch.cuda.current_stream(self._form[2]).wait_event(self._copied)
        self._on_device = self._copied = None

    def prefetch(self) -> Tensor:
        if self._on_device is None:
            shape, dtype, device = self._form
            self._on_device = torch.empty(shape, dtype=dtype, device=device)
            pieces = _pieces(self._on_device)
            self._copy([(piece, page[: len(piece)]) for page, piece in zip(self._pages, pieces, strict=True)])
        return self._on_device

    def fetch(self) -> Tensor:
        tensor = self.prefetch()
        self.leave_device()
        return tensor

    def _copy(self, targets_and_sources: list[tuple[Tensor, Tensor]]) -> None:
        with self._pool.copying():
            for target, source in targets_and_sources:
                target.copy_(source, non_blocking=True)
        self._copied = None if self._pool.stream is None else self._pool.stream.record_event()

    def __del__(self) -> None:
        self.leave_device()
        self._pool.free_pages += self._pages


def _pieces(tensor: Tensor) -> tuple[Tensor, ...]:
    return tensor.view(-1).view(torch.uint8).split(PAGE_BYTES)

"""Serves a Llama model with no PyTorch: `python -m examples.generate "A prompt" "Another" [--gpu] [--fp8]`.

It has a paged KV cache, continuous batching with chunked prefill, and one CUDA graph for the decoding step. Requests
that begin alike share their pages, as the `--samples` of one prompt do.
To read a model, it needs `pip install huggingface_hub safetensors 'tokenizers<1'`. `--gpu` needs the `cu13` extra.
"""

from __future__ import annotations

import importlib
import operator
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Annotated, Any

import numpy as np
import typer

import fa_numba
from examples import llama
from examples.cuda_graphs import Graph

PAGE = 16  # tokens


@dataclass
class Request:
    tokens: list[int]  # the prompt, and then what has been generated
    limit: int  # on their number
    pages: list[int] = field(default_factory=list)


class Server:
    """Generates text. Up to `slots` requests run at once, and share a cache of `pages` pages.

    A request may have `context` tokens. A step takes up to `chunk` tokens of each prompt. At a `temperature` of 0, each
    new token is the likeliest.
    """

    def __init__(
        self,
        model: llama.Llama,
        *,
        slots: int,
        pages: int,
        context: int,
        chunk: int = 512,
        fp8: bool = False,
        temperature: float = 0.0,
        seed: int = 0,
        backend: str | None = None,
    ) -> None:
        self.model, self.chunk, self.context = model, chunk, min(context, pages * PAGE)
        self.backend = backend
        self.waiting: deque[Request] = deque()
        self.running: dict[int, Request] = {}  # by slot
        self.free_slots, self.free_pages = list(range(slots)), list(range(pages))
        self.readers: Counter[int] = Counter()  # of each page
        self.temperature, self.random = temperature, model.xp.random.RandomState(seed)
        # The largest of the logits plus Gumbel noise is a draw from their softmax.
        self.noise = model.xp.zeros((slots, len(model.embedding)), np.float32) if temperature else None
        self.end_tokens = np.ravel(model.config.get("eos_token_id", [])).tolist()
        self.lengths = np.zeros(slots, np.int32)  # of what the cache holds
        self.page_table = np.zeros((slots, -(-self.context // PAGE)), np.int32)

        xp, shape = model.xp, (pages, PAGE, model.kv_heads, model.d)
        stored, dtype = (np.uint8, llama.FLOAT8) if fp8 else (model.dtype, model.dtype)  # CuPy cannot allocate FP8
        self.caches = [[xp.zeros(shape, stored).view(dtype) for _ in "kv"] for _ in model.layers]
        self.scales = [model.float8_scales(layer) if fp8 else {} for layer in model.layers]
        self.rotary = model.rotary(self.page_table.shape[1] * PAGE)
        self.decode: Callable[..., Any] = self.next_tokens
        if xp is not np:  # every slot is idle in the capture, so nothing is written
            tokens, offsets = np.zeros(slots, np.int32), np.zeros(slots + 1, np.int32)
            self.decode = Graph(self._forward, tokens, offsets, self.lengths, self.page_table)

    def submit(self, prompt: list[int], new_tokens: int) -> Request:
        """Queues a request, whose `tokens` grow as the server steps. It may come at any time."""
        if not prompt or new_tokens < 1:
            raise ValueError("a request needs a prompt and a new token, at least one of each")
        if len(prompt) + new_tokens > self.context:
            raise ValueError(f"{len(prompt)} + {new_tokens} tokens do not fit a context of {self.context}")
        self.waiting.append(Request(list(prompt), len(prompt) + new_tokens))
        return self.waiting[-1]

    def run(self) -> None:
        while self.waiting or self.running:
            self.step()

    def step(self) -> None:
        """Runs the model once, on a chunk of each prompt and on the newest token of each other request."""
        self._admit()
        new: list[list[int]] = [[] for _ in self.lengths]  # a slot with no tokens is idle
        for slot, request in self.running.items():
            new[slot] = request.tokens[self.lengths[slot] : self.lengths[slot] + self.chunk]
        tokens = np.array([token for each in new for token in each], np.int32)
        offsets = np.cumsum([0, *map(len, new)], dtype=np.int32)
        if self.noise is not None:
            self.noise[...] = self.random.gumbel(0, self.temperature, self.noise.shape)
        if max(map(len, new)) <= 1:  # the graph has fixed shapes, and attention ignores rows past the last offset
            chosen = self.decode(np.pad(tokens, (0, len(new) - len(tokens))), offsets, self.lengths, self.page_table)
        else:
            chosen = self.next_tokens(tokens, offsets, self.lengths, self.page_table)
        self.lengths += np.diff(offsets)
        for slot, token in enumerate(chosen.tolist()):
            if slot in self.running and self.lengths[slot] == len(self.running[slot].tokens):  # the prompt is all in
                self._extend(slot, token)

    def next_tokens(self, *batch: np.ndarray) -> Any:
        """Returns the token after each slot's last, with no graph."""
        return self._forward(*map(self.model.xp.asarray, batch))

    def _forward(self, tokens: Any, offsets: Any, lengths: Any, page_table: Any) -> Any:
        batch = {"cu_seqlens_q": offsets, "cache_seqlens": lengths, "page_table": page_table, "backend": self.backend}

        def attend(layer: int, q: Any, k: Any, v: Any) -> Any:  # rotates q and k, stores k and v, and attends
            k_cache, v_cache = self.caches[layer]
            options = batch | self.rotary | self.scales[layer]
            return fa_numba.attention_with_kvcache(q, k_cache, v_cache, k=k, v=v, causal=True, **options)

        logits = self.model.logits(tokens, attend, rows=offsets[1:] - 1)
        return (logits if self.noise is None else logits + self.noise).argmax(1)

    def _admit(self) -> None:
        """Starts requests in order. Each gets all its pages at once, so that none is ever evicted."""
        while self.waiting and self.free_slots:
            shared, are_filled = self._pages_in_common(self.waiting[0])
            if not are_filled or (needed := -(-self.waiting[0].limit // PAGE) - len(shared)) > len(self.free_pages):
                break
            slot, request = self.free_slots.pop(), self.waiting.popleft()
            request.pages = shared + [self.free_pages.pop() for _ in range(needed)]
            self.page_table[slot, : len(request.pages)], self.lengths[slot] = request.pages, len(shared) * PAGE
            self.running[slot] = request
            self.readers.update(request.pages)

    def _pages_in_common(self, request: Request) -> tuple[list[int], bool]:
        """The most whole pages with which a running request also begins, and whether the cache holds them yet."""
        found: list[tuple[list[int], bool]] = [([], True)]
        for slot, other in self.running.items():
            alike = map(operator.eq, request.tokens[:-1], other.tokens)  # the last token has to run, for its logits
            count = sum(takewhile(bool, alike)) // PAGE
            found.append((other.pages[:count], bool(self.lengths[slot] >= count * PAGE)))
        return max(found, key=lambda each: (len(each[0]), each[1]))

    def _extend(self, slot: int, token: int) -> None:
        request = self.running[slot]
        request.tokens.append(token)
        if len(request.tokens) == request.limit or token in self.end_tokens:
            self.readers.subtract(self.running.pop(slot).pages)
            self.free_pages += [page for page in request.pages if not self.readers[page]]
            self.free_slots.append(slot)
            self.lengths[slot] = 0


def main(
    prompts: list[str],
    model: Annotated[str, typer.Option(help="A folder, or a name on the Hub.")] = "HuggingFaceTB/SmolLM2-135M-Instruct",
    new_tokens: Annotated[int, typer.Option(min=1, help="The most to add to each prompt.")] = 32,
    samples: Annotated[int, typer.Option(min=1, help="How many texts to make from each prompt.")] = 1,
    temperature: Annotated[
        float | None, typer.Option(min=0, max=100, help="By default, 1 with --samples, else 0.")
    ] = None,
    seed: Annotated[int, typer.Option(min=0, max=2**32 - 1, help="Of the samples, which also depend on --slots.")] = 0,
    slots: Annotated[int, typer.Option(min=1, help="The most texts that run at once.")] = 8,
    gpu: Annotated[bool, typer.Option("--gpu", help="Use CuPy in place of NumPy.")] = False,
    fp8: Annotated[bool, typer.Option("--fp8", help="Keep the KV cache in 8 bits.")] = False,
) -> None:
    """Continue each prompt with the likeliest tokens, or with samples."""
    try:
        network, tokenizer = llama.load(model, importlib.import_module("cupy") if gpu else np)
        encoded = [tokenizer.encode(prompt).ids for prompt in prompts for _ in range(samples)]
        context, slots = max(map(len, encoded)) + new_tokens, min(slots, len(encoded))
        pages, temperature = slots * -(-context // PAGE), float(samples > 1) if temperature is None else temperature
        server = Server(network, slots=slots, pages=pages, context=context, fp8=fp8, temperature=temperature, seed=seed)
        requests = [server.submit(prompt, new_tokens) for prompt in encoded]
    except ModuleNotFoundError as error:
        raise SystemExit(f"Error: {error}. See the top of examples/generate.py for what to install.") from error
    except (OSError, ValueError) as error:
        raise SystemExit(f"Error: {error}") from error
    server.run()
    for request in requests:
        print(tokenizer.decode(request.tokens), end="\n\n")


if __name__ == "__main__":
    typer.run(main)

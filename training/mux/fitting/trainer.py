"""The training loop for any `Network`, on one device or under torchrun.

Every random draw follows from the seed and the step, so a resumed run repeats an unbroken one.
"""

import copy
import sys
import time
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from functools import lru_cache
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, distributed
from tqdm import tqdm

from usct_edge.runtime.core.errors import UsctError, reading
from usct_edge.training.mux.data.batches import Batches
from usct_edge.training.mux.fitting.feature_cache import FeatureCache
from usct_edge.training.mux.fitting.frame_feed import FrameFeed
from usct_edge.training.mux.models.base import Network
from usct_edge.training.mux.models.features import Features
from usct_edge.training.mux.scoring.metrics import Scores
from usct_edge.training.shared.checkpoint import load_data, save_data
from usct_edge.training.shared.muon import Muon

WARM_UP, COOL_DOWN = 0.02, 0.85  # shares of the run, over which the learning rate rises and falls in straight lines
NARROWEST_ORTHOGONAL = 16  # output channels; the heads are narrower, and are left to AdamW
SAVE_EVERY_S = 120.0
OPTIONS = {"steps": "steps (set by --epochs)", "seconds": "seconds (set by --minutes)", "start": "--continue-from"}


class DivergedError(UsctError):
    """The weights are no longer finite."""


@dataclass(frozen=True)
class Schedule:
    """The run lasts `steps`, or `seconds` of training if that is given. `batch` is for each process."""

    steps: int
    batch: int
    learning_rate: float
    seed: int = 0
    seconds: float | None = None
    mixed_precision: bool = False
    weight_decay: float = 0.1
    reports: int = 10  # validations on the way


@dataclass
class Progress:
    step: int = 0
    seconds: float = 0.0
    reports: int = 0


class Objective(torch.nn.Module):
    """Frames and maps to the loss, as one module that can be captured or distributed."""

    def __init__(self, network: Network, half: torch.dtype | None) -> None:
        super().__init__()
        self.network, self.half_type = network, half

    def forward(self, frames: Tensor | Features, maps: Tensor) -> Tensor:
        with torch.autocast(maps.device.type, self.half_type, self.half_type is not None, cache_enabled=False):
            outputs = self.network(frames)
        return self.network.loss(outputs, maps)


class Trainer:
    def __init__(
        self, network: Network, data: FrameFeed | FeatureCache, schedule: Schedule, start: str | None = None
    ) -> None:
        """`start` names the weights that the network came with, so that a run resumes only from its own."""
        self.start = start
        self.network, self.data, self.schedule = network.to(data.device), data, schedule
        self.rank, self.ranks = 0, 1
        cuda = data.device.type == "cuda"
        for layer in network.modules():
            if isinstance(layer, torch.nn.Conv2d | torch.nn.ConvTranspose2d):
                layer.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        half = torch.float16 if cuda and not torch.cuda.is_bf16_supported(False) else torch.bfloat16
        self.objective: torch.nn.Module = Objective(network, half if schedule.mixed_precision else None).train()
        if distributed.is_initialized():
            self.rank, self.ranks = distributed.get_rank(), distributed.get_world_size()
            self.objective = torch.nn.parallel.DistributedDataParallel(self.objective)
        elif cuda and isinstance(data, FrameFeed):
            self._capture()
        self.optimizers = _optimizers(network, schedule, fused=cuda)
        self.scaler = torch.amp.GradScaler(enabled=schedule.mixed_precision and half == torch.float16)
        self.progress = Progress()

    def fit(self, validation: Batches, state: Path | None = None) -> Scores:
        """Train to the end of the schedule, saving to `state` on the way. Returns the final validation scores."""
        done, saved_s = self._share_done(), self.progress.seconds
        loss_sum, summed_from = torch.zeros((), device=self.data.device), self.progress.step
        batches = self._batches(self.progress.step)
        style = "{l_bar}{bar}| {elapsed}<{remaining}{postfix}"
        with tqdm(desc="Training", total=1.0, initial=done, bar_format=style, disable=self.rank > 0 or None) as bar:
            while done < 1:
                began = time.perf_counter()
                loss_sum += self._step(*next(batches), done)
                self.progress.step += 1
                self.progress.seconds += time.perf_counter() - began
                done = self._share_done()
                bar.set_postfix_str(f"step {self.progress.step}", refresh=False)
                bar.update(done - bar.n)
                report = int(done * self.schedule.reports) > self.progress.reports
                if not report and self.progress.seconds - saved_s < SAVE_EVERY_S:
                    continue
                loss, summed_from = float(loss_sum) / (self.progress.step - summed_from), self.progress.step
                loss_sum.zero_()
                if not all(weights.isfinite().all() for weights in self.network.parameters()):
                    raise DivergedError(f"Training diverged by step {self.progress.step}. Lower --learning-rate.")
                self.progress.reports = int(done * self.schedule.reports)
                if self.rank == 0 and state is not None:
                    self._save(state)
                saved_s = self.progress.seconds
                if self.rank == 0 and report and done < 1:
                    scores = validate(self.network, validation)
                    bar.write(f"step {self.progress.step}: loss {loss:.4f}, validation {scores}", sys.stderr)
        return validate(self.network, validation)

    def resume(self, state: Path) -> bool:
        """Go on from `state`, if it exists. The first process wrote it, and the others may not share its disk."""
        with reading(state, "a training state", "Delete it to start again."):
            shared = [load_data(state) if self.rank == 0 and state.exists() else None]
            if self.ranks > 1:
                distributed.broadcast_object_list(shared)
            if (content := shared[0]) is None:
                return False
            if changed := [key for key, value in self._identity().items() if content["run"].get(key) != value]:
                was = ", ".join(f"{OPTIONS.get(key, key)}={content['run'].get(key)}" for key in changed)
                raise UsctError(
                    f"{state} is from a run with {was}. Repeat those settings, or delete it to start again."
                )
            self.network.load_state_dict(content["weights"])
            for optimizer, saved in zip(self.optimizers, content["optimizers"], strict=True):
                optimizer.load_state_dict(saved)
            self.scaler.load_state_dict(content["scaler"])
            self.progress = Progress(**content["progress"])
        return True

    def _capture(self) -> None:
        """Launching a step's thousand small kernels takes longer than running them, so it is replayed as a graph."""
        frames, maps = next(self._batches(0))
        assert isinstance(frames, Tensor)
        # The graph's gradients come from its capture stream by design.
        torch.autograd.graph.set_warn_on_accumulate_grad_stream_mismatch(False)
        before = copy.deepcopy(self.network.state_dict())
        torch.cuda.make_graphed_callables(self.objective, (frames, maps), allow_unused_input=True)
        self.network.load_state_dict(before)  # The trial runs moved the running statistics.

    def _step(self, inputs: Tensor | Features, maps: Tensor, done: float) -> Tensor:
        rate = self.schedule.learning_rate * min(1.0, (done + 1e-3) / WARM_UP) * min(1.0, (1 - done) / COOL_DOWN)
        if not self.network.training:
            self.network.train()
        loss = self.objective(inputs, maps)
        self.network.zero_grad()
        self.scaler.scale(loss).backward()
        for optimizer in self.optimizers:
            self.scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_norm_(self.network.parameters(), 1.0)
        for optimizer in self.optimizers:
            for group in optimizer.param_groups:
                group["lr"] = rate
            self.scaler.step(optimizer)
        self.scaler.update()
        return loss.detach()

    def _batches(self, first: int) -> Iterator[tuple[Tensor | Features, Tensor]]:
        return self.data.training_batches(
            (self._indices(step), np.random.default_rng([self.schedule.seed, 1, step, self.rank]))
            for step in count(first)
        )

    def _indices(self, step: int) -> list[int]:
        first = (step * self.ranks + self.rank) * self.schedule.batch
        positions = (divmod(n, len(self.data)) for n in range(first, first + self.schedule.batch))
        return [_shuffled(len(self.data), self.schedule.seed, epoch)[place] for epoch, place in positions]

    def _share_done(self) -> float:
        if self.schedule.seconds is None:
            return self.progress.step / self.schedule.steps
        if self.ranks > 1:  # One clock, or the processes would stop at different steps.
            seconds = torch.tensor(self.progress.seconds, device=self.data.device)
            distributed.broadcast(seconds, 0)
            self.progress.seconds = float(seconds)
        return min(1.0, self.progress.seconds / self.schedule.seconds)

    def _identity(self) -> dict[str, object]:
        return asdict(self.schedule) | {
            "network": type(self.network).__name__,
            "geometry": repr(self.network.geometry),
            "samples": len(self.data),
            "processes": self.ranks,
            "faults": self.data.faults is not None,
            "cached": isinstance(self.data, FeatureCache),
            "start": self.start,
        }

    def _save(self, state: Path) -> None:
        optimizers = [optimizer.state_dict() for optimizer in self.optimizers]
        content = {"weights": self.network.state_dict(), "optimizers": optimizers, "scaler": self.scaler.state_dict()}
        save_data(content | {"run": self._identity(), "progress": asdict(self.progress)}, state)


@lru_cache(maxsize=4)
def _shuffled(samples: int, seed: int, epoch: int) -> list[int]:
    return np.random.default_rng([seed, 0, epoch]).permutation(samples).tolist()


def _optimizers(network: Network, schedule: Schedule, fused: bool) -> list[torch.optim.Optimizer]:
    """Return AdamW, and Muon for the convolutions of a network that asks for it. Only matrices decay."""
    groups: dict[str, list[Tensor]] = {"convolutions": [], "matrices": [], "vectors": []}
    for weights in network.parameters():
        orthogonal = network.orthogonal_updates and weights.ndim == 4 and len(weights) >= NARROWEST_ORTHOGONAL
        if weights.requires_grad:
            groups["convolutions" if orthogonal else "matrices" if weights.ndim > 1 else "vectors"].append(weights)
    plain: list[dict[str, Any]] = [{"params": groups["matrices"]}, {"params": groups["vectors"], "weight_decay": 0.0}]
    rate, decay = schedule.learning_rate, schedule.weight_decay
    optimizers: list[torch.optim.Optimizer] = [torch.optim.AdamW(plain, rate, (0.9, 0.98), 1e-8, decay, fused=fused)]
    return [*optimizers, Muon(groups["convolutions"], rate, decay)] if groups["convolutions"] else optimizers


@torch.no_grad()
def validate(network: Network, data: Batches) -> Scores:
    network.eval()
    return Scores.over((network(frames.float())["sos"], maps) for frames, maps in data.in_order(8))

"""The training loop for any `Network`, on one device or under torchrun.

Every random draw depends only on the seed and the step, so a resumed run repeats an uninterrupted one.
"""

import copy
import logging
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

WARM_UP, COOL_DOWN = 0.02, 0.85  # fractions of the run for the learning rate's linear warm-up and linear decay
MUON_MIN_CHANNELS = 16  # Layers with fewer output channels, such as the heads, use AdamW and not Muon.
SAVE_EVERY_S = 120.0
OPTIONS = {"steps": "steps (set by --epochs)", "seconds": "seconds (set by --minutes)", "start": "--continue-from"}


class DivergedError(UsctError):
    """The weights are no longer finite."""


@dataclass(frozen=True)
class Schedule:
    """The hyperparameters of a run. It lasts `steps`, or `seconds` of training if given. `batch` is per process."""

    steps: int
    batch: int
    learning_rate: float
    seed: int = 0
    seconds: float | None = None
    mixed_precision: bool = False
    weight_decay: float = 0.1
    reports: int = 10  # the number of validations in a run


@dataclass
class Progress:
    """The steps, seconds of training and validation reports that a run has completed."""

    step: int = 0
    seconds: float = 0.0
    reports: int = 0


class Objective(torch.nn.Module):
    """A network and its loss as one module, for CUDA graph capture or DistributedDataParallel."""

    def __init__(self, network: Network, half: torch.dtype | None) -> None:
        super().__init__()
        self.network = network
        self.half_type = half

    def forward(self, frames: Tensor | Features, maps: Tensor) -> Tensor:
        """Return the scalar loss for a batch of frames or features, and its true maps (batch, rows, columns) in m/s."""
        with torch.autocast(maps.device.type, self.half_type, self.half_type is not None, cache_enabled=False):
            outputs = self.network(frames)
        return self.network.loss(outputs, maps)


class Trainer:
    """Trains a network on a schedule, and saves and resumes the training state."""

    def __init__(
        self, network: Network, data: FrameFeed | FeatureCache, schedule: Schedule, start: str | None = None
    ) -> None:
        """Set up a run. `start` identifies the initial weights, so that a state saved from other ones is refused."""
        self.start = start
        self.network = network.to(data.device)
        self.data = data
        self.data_fingerprint = data.dataset.fingerprint()
        self.schedule = schedule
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
            self._capture_cuda_graph()
        self.optimizers = _optimizers(network, schedule, fused=cuda)
        self.scaler = torch.amp.GradScaler(enabled=schedule.mixed_precision and half == torch.float16)
        self.progress = Progress()

    def fit(self, validation: Batches, state: Path | None = None) -> Scores:
        """Train to the end of the schedule, saving to `state` periodically. Return the final validation scores."""
        done = self._fraction_done()
        saved_s = self.progress.seconds
        loss_sum = torch.zeros((), device=self.data.device)
        summed_from = self.progress.step
        batches = self._batches(self.progress.step)
        bar_format = "{l_bar}{bar}| {elapsed}<{remaining}{postfix}"
        with tqdm(
            desc="Training", total=1.0, initial=done, bar_format=bar_format, disable=self.rank > 0 or None
        ) as bar:
            while done < 1:
                began = time.perf_counter()
                loss_sum += self._step(*next(batches), done)
                self.progress.step += 1
                self.progress.seconds += time.perf_counter() - began
                done = self._fraction_done()
                bar.set_postfix_str(f"step {self.progress.step}", refresh=False)
                bar.update(done - bar.n)
                report = int(done * self.schedule.reports) > self.progress.reports
                if not report and self.progress.seconds - saved_s < SAVE_EVERY_S:
                    continue
                loss = float(loss_sum) / (self.progress.step - summed_from)
                summed_from = self.progress.step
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
        """Load the training state if it exists, and return whether it did.

        Rank 0 reads the file and broadcasts it, because the other ranks may not share its disk.
        """
        with reading(state, "a training state", "Delete it to start again."):
            shared = [load_data(state) if self.rank == 0 and state.exists() else None]
            if self.ranks > 1:
                distributed.broadcast_object_list(shared)
            if (content := shared[0]) is None:
                return False
            if "data" not in content:
                logging.getLogger(__name__).warning(
                    "%s does not record its data set, so it cannot be checked that this is the same one.", state
                )
            elif content["data"] != self.data_fingerprint:
                raise UsctError(
                    f"{state} is from a run on other training frames. Repeat its --data and splits, or delete it to "
                    "start again."
                )
            if changed := [key for key, value in self._run_settings().items() if content["run"].get(key) != value]:
                saved_settings = ", ".join(f"{OPTIONS.get(key, key)}={content['run'].get(key)}" for key in changed)
                raise UsctError(
                    f"{state} is from a run with {saved_settings}. Repeat those settings, or delete it to start again."
                )
            self.network.load_state_dict(content["weights"])
            for optimizer, saved in zip(self.optimizers, content["optimizers"], strict=True):
                optimizer.load_state_dict(saved)
            self.scaler.load_state_dict(content["scaler"])
            self.progress = Progress(**content["progress"])
        return True

    def _capture_cuda_graph(self) -> None:
        """Capture the objective as a CUDA graph. Its thousand small kernels take longer to launch than to run."""
        frames, maps = next(self._batches(0))
        assert isinstance(frames, Tensor)
        # The graph's gradients come from its capture stream by design.
        torch.autograd.graph.set_warn_on_accumulate_grad_stream_mismatch(False)
        before = copy.deepcopy(self.network.state_dict())
        torch.cuda.make_graphed_callables(self.objective, (frames, maps), allow_unused_input=True)
        self.network.load_state_dict(before)  # The warm-up passes changed the batch-norm statistics.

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

    def _fraction_done(self) -> float:
        if self.schedule.seconds is None:
            return self.progress.step / self.schedule.steps
        if self.ranks > 1:  # All ranks use rank 0's clock, or they would stop at different steps.
            seconds = torch.tensor(self.progress.seconds, device=self.data.device)
            distributed.broadcast(seconds, 0)
            self.progress.seconds = float(seconds)
        return min(1.0, self.progress.seconds / self.schedule.seconds)

    def _run_settings(self) -> dict[str, object]:
        """Return the settings that a saved state must match to be resumed."""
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
        run = {"run": self._run_settings(), "data": self.data_fingerprint, "progress": asdict(self.progress)}
        save_data(content | run, state)


@lru_cache(maxsize=4)
def _shuffled(samples: int, seed: int, epoch: int) -> list[int]:
    return np.random.default_rng([seed, 0, epoch]).permutation(samples).tolist()


def _optimizers(network: Network, schedule: Schedule, fused: bool) -> list[torch.optim.Optimizer]:
    """Return AdamW, and Muon for the convolutions if the network asks for it. Vectors get no weight decay."""
    groups: dict[str, list[Tensor]] = {"convolutions": [], "matrices": [], "vectors": []}
    for weights in network.parameters():
        orthogonal = network.orthogonal_updates and weights.ndim == 4 and len(weights) >= MUON_MIN_CHANNELS
        if weights.requires_grad:
            groups["convolutions" if orthogonal else "matrices" if weights.ndim > 1 else "vectors"].append(weights)
    adamw_groups: list[dict[str, Any]] = [
        {"params": groups["matrices"]},
        {"params": groups["vectors"], "weight_decay": 0.0},
    ]
    rate, decay = schedule.learning_rate, schedule.weight_decay
    optimizers: list[torch.optim.Optimizer] = [
        torch.optim.AdamW(adamw_groups, rate, (0.9, 0.98), 1e-8, decay, fused=fused)
    ]
    return [*optimizers, Muon(groups["convolutions"], rate, decay)] if groups["convolutions"] else optimizers


@torch.no_grad()
def validate(network: Network, data: Batches) -> Scores:
    """Put the network in eval mode, and return its scores on all of `data`."""
    network.eval()
    return Scores.over((network(frames.float())["sos"], maps) for frames, maps in data.in_order(8))

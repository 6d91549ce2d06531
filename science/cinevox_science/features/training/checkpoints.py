"""The state of a training run, from which it can be resumed."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim.lr_scheduler import LambdaLR

StateDict = dict[str, Any]


@dataclass(frozen=True)
class Checkpoints:
    """`save` is called with the state after each epoch. `saved_state` is one to resume from."""

    saved_state: StateDict | None = None
    save: Callable[[StateDict], None] = lambda state: None


NO_CHECKPOINTS = Checkpoints()


class TrainingState:
    """Everything that changes during training. `losses` has an entry per completed epoch.

    `generator` draws initial weights and dropout masks; `rng` draws the order of the clips.
    """

    def __init__(self, seed: int) -> None:
        self.generator, self.rng = torch.Generator().manual_seed(seed), np.random.default_rng(seed)
        self.losses: list[Any] = []

    def create_optimizer(
        self, groups: list[tuple[list[Tensor], float]], saved_state: StateDict | None
    ) -> None:
        """Create Adam for (parameters, base learning rate) `groups`, and restore `saved_state`."""
        self.parameters = [parameter for parameters, _ in groups for parameter in parameters]
        self.optimizer = torch.optim.Adam([{"params": p, "lr": lr} for p, lr in groups], fused=True)
        if saved_state is None:
            return
        for parameter, value in zip(self.parameters, saved_state["parameters"], strict=True):
            parameter.detach().copy_(value)
        # The saved groups have scheduled learning rates, and the scheduler requires the base rates.
        base_groups = {"param_groups": self.optimizer.state_dict()["param_groups"]}
        self.optimizer.load_state_dict(saved_state["optimizer"] | base_groups)
        self.generator.set_state(saved_state["dropout"])
        self.rng.bit_generator.state, self.losses = saved_state["order"], saved_state["losses"]

    def create_scheduler(self, schedule: Callable[[int], float], steps_per_epoch: int) -> LambdaLR:
        """`schedule` maps a step's index in the entire run to the learning rate's factor."""
        start = len(self.losses) * steps_per_epoch
        return LambdaLR(self.optimizer, lambda step_index: schedule(start + step_index))

    def apply_dropout(self, features: Tensor, probability: float) -> Tensor:
        keep_mask = torch.rand(features.shape, generator=self.generator) >= probability
        return features * keep_mask.to(features.device) / (1 - probability)

    def to_dict(self) -> StateDict:
        return {
            "parameters": [parameter.detach() for parameter in self.parameters],
            "optimizer": self.optimizer.state_dict(),
            "dropout": self.generator.get_state(),
            "order": self.rng.bit_generator.state,
            "losses": self.losses,
        }

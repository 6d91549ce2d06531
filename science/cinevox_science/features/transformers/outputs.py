"""The outputs of a model's inner modules, computed no deeper than the last of them."""

import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from torch import Tensor, nn


class _OutputsCompleteError(Exception):
    """Ends the forward pass."""


class OutputRecorder:
    """Records the first output of each of `modules`. Several threads may call `run` at once.

    `transform` is applied to each output as soon as it is computed, so that only its result is
    retained. It must copy an output that the model later modifies in place.
    """

    def __init__(
        self, modules: Sequence[nn.Module], transform: Callable[[Tensor], Tensor] = lambda x: x
    ) -> None:
        self._transform, self._module_count = transform, len(modules)
        self._thread_state = threading.local()
        for index, module in enumerate(modules):
            module.register_forward_hook(partial(self._record_output, index))

    def run(self, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> list[Tensor]:
        """Call `forward` until all modules have run, and return their outputs in order."""
        outputs = self._thread_state.outputs = dict[int, Tensor]()
        try:
            with suppress(_OutputsCompleteError):
                forward(*args, **kwargs)
        finally:
            del self._thread_state.outputs
        return [outputs[index] for index in range(self._module_count)]

    def _record_output(self, index: int, module: nn.Module, inputs: Any, output: Any) -> None:
        if (outputs := getattr(self._thread_state, "outputs", None)) is None:
            return
        outputs[index] = self._transform(output if isinstance(output, Tensor) else output[0])
        if len(outputs) == self._module_count:
            raise _OutputsCompleteError

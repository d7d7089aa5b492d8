"""Whether the calls that should clip gradients get any."""


class Clipping:
    def __init__(self) -> None:
        # The most steps in a row that were meant to be clipped, and were not.
        self.most_idle = 0
        self._idle = 0
        self._is_called = False
        self._has_clipped = False

    def on_clip(self, has_gradients: bool) -> None:
        self._is_called = True
        self._has_clipped |= has_gradients

    def on_backward(self) -> None:
        """What was clipped before the first backward pass of a step is not that step's gradient."""
        self._has_clipped = False

    def on_step(self) -> None:
        if self._is_called:
            self._idle = 0 if self._has_clipped else self._idle + 1
            self.most_idle = max(self.most_idle, self._idle)
        self._is_called = self._has_clipped = False

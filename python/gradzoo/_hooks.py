"""Where a run gets its events from: PyTorch's global hooks, and wrappers around a few functions.

Each wrapper calls the original with the same arguments. An error of the watcher's own ends the watching and nothing
else.
"""

import contextlib
import functools
import inspect
import sys
import threading
import traceback
import types
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from ._inventory import frames
from ._run import Run

Function = Callable[..., Any]


class Hooks:
    def __init__(self, run: Run, on_progress: Callable[[], None]) -> None:
        """`on_progress` is called after each backward pass and each step, and may end the process."""
        # What went wrong inside the watcher, if anything has.
        self.error: str | None = None
        self._run, self._on_progress = run, on_progress
        self._undo = contextlib.ExitStack()
        self._lock = threading.RLock()
        self._is_busy = self._is_in_backward = self._has_accelerate = False
        self._is_on = True
        # For the step that is under way: how often it has evaluated its closure. None if it is not measured.
        self._evaluations: int | None = None
        self._steps = 0
        self._optimizers: weakref.WeakSet[Optimizer] = weakref.WeakSet()

        enter, registry = self._undo.enter_context, nn.modules.module
        enter(register_optimizer_step_pre_hook(self._before_step))
        enter(register_optimizer_step_post_hook(self._after_step))
        enter(registry.register_module_parameter_registration_hook(self._guarded(run.ties.on_parameter)))
        enter(registry.register_module_module_registration_hook(self._guarded(run.ties.on_layer)))
        self._wrap(torch.autograd, "backward", self._backward)
        self._wrap(torch.amp.GradScaler, "step", self._scaled_step)
        for name in ["clip_grad_norm_", "clip_grad_value_", "clip_grads_with_norm_"]:
            self._wrap(nn.utils, name, self._clip)
            self._wrap(nn.utils.clip_grad, name, self._clip)

    def remove(self) -> None:
        self._is_on = False
        self._undo.close()
        self._run.close()

    @contextlib.contextmanager
    def guard(self) -> Iterator[None]:
        with self._lock:
            was_busy, self._is_busy = self._is_busy, True
            try:
                yield
            except BaseException as error:
                # A panic in the Rust half is no `Exception`.
                if isinstance(error, KeyboardInterrupt | SystemExit):
                    raise
                self.error, self._is_on = self.error or f"{type(error).__name__}: {error}", False
                self._run.close()
                print(
                    f"gradzoo: the watcher has failed, and the script goes on\n{traceback.format_exc()}",
                    file=sys.stderr,
                )
            finally:
                self._is_busy = was_busy

    def _is_off(self) -> bool:
        # First, since the compiler traces these functions and can follow nothing else in them.
        return torch.compiler.is_compiling() or not self._is_on

    def _guarded(self, function: Function) -> Function:
        def guarded(*arguments: Any) -> None:
            if not self._is_off():
                with self.guard():
                    function(*arguments)

        return guarded

    def _wrap(self, owner: object, name: str, wrapper: Function) -> None:
        if (original := getattr(owner, name, None)) is None:
            return

        @functools.wraps(original)
        def wrapped(*args: Any, **kwargs: Any) -> Any:
            return original(*args, **kwargs) if self._is_off() else wrapper(original, *args, **kwargs)

        setattr(owner, name, wrapped)
        self._undo.callback(setattr, owner, name, original)

    def _backward(self, original: Function, tensors: Any, *args: Any, **kwargs: Any) -> Any:
        # A reentrant checkpoint has a backward pass of its own inside the script's.
        if self._is_in_backward:
            return original(tensors, *args, **kwargs)
        watching = contextlib.ExitStack()
        with self.guard():
            self._run.release()
            self._wrap_accelerate()
            watching.enter_context(self._run.backward(tensors if isinstance(tensors, list | tuple) else [tensors]))
        self._is_in_backward = True
        try:
            result = original(tensors, *args, **kwargs)
        finally:
            self._is_in_backward = False
            with self.guard():
                watching.close()
        self._progress()
        return result

    def _before_step(self, optimizer: Optimizer, args: tuple, kwargs: dict) -> tuple[tuple, dict] | None:
        if self._is_off() or _is_inner_step():
            return None
        self._evaluations = None
        closure = args[1] if len(args) > 1 and _takes_a_closure(optimizer) else kwargs.get("closure")
        if not callable(closure):
            self._begin_step(optimizer)
            return None

        # The gradients come only with the closure.
        def evaluate(*args: Any, **kwargs: Any) -> Any:
            loss = closure(*args, **kwargs)
            if self._evaluations is None:
                self._begin_step(optimizer)
            else:
                self._evaluations += 1
            return loss

        if "closure" in kwargs:
            return args, kwargs | {"closure": evaluate}
        return (args[0], evaluate, *args[2:]), kwargs

    def _begin_step(self, optimizer: Optimizer) -> None:
        with self.guard():
            # A fused optimizer is called for a step that overflows too, and skips it itself.
            if not self._is_on or getattr(optimizer, "found_inf", None):
                return
            if optimizer not in self._optimizers:
                self._optimizers.add(optimizer)
                weakref.finalize(optimizer, self._release).atexit = False
            self._run.before_step(optimizer)
            self._evaluations = 1

    def _after_step(self, optimizer: Optimizer, *_: Any) -> None:
        if self._is_off() or _is_inner_step() or self._evaluations is None:
            return
        with self.guard():
            self._run.after_step(optimizer, self._evaluations > 1 or isinstance(optimizer, torch.optim.LBFGS))
        self._evaluations, self._steps = None, self._steps + 1
        self._progress()

    def _scaled_step(self, original: Function, scaler: Any, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        steps = self._steps
        result = original(scaler, optimizer, *args, **kwargs)
        if self._steps == steps and scaler.is_enabled():
            with self.guard():
                if any(scaler._found_inf_per_device(optimizer).values()):
                    self._run.skip(optimizer)
            self._progress()
        return result

    def _clip(self, original: Function, parameters: Any, *args: Any, **kwargs: Any) -> Any:
        tensors = [parameters] if isinstance(parameters, torch.Tensor) else list(parameters)
        with self.guard():
            self._run.clipping.on_clip(any(tensor.grad is not None for tensor in tensors))
        # PyTorch has a warning of its own for a generator.
        is_generator = isinstance(parameters, types.GeneratorType)
        return original((own for own in tensors) if is_generator else tensors, *args, **kwargs)

    def _wrap_accelerate(self) -> None:
        """It calls none of PyTorch's clipping functions if it is given nothing."""

        def clip(original: Function, accelerator: Any, *args: Any, **kwargs: Any) -> Any:
            return self._clip(functools.partial(original, accelerator), *args, **kwargs)

        if not self._has_accelerate and (module := sys.modules.get("accelerate.accelerator")):
            self._has_accelerate = True
            self._wrap(module.Accelerator, "clip_grad_norm_", clip)

    def _release(self) -> None:
        # The collector may call this in the middle of anything. The next backward pass then does it.
        if self._is_on and not (self._is_busy or self._is_in_backward):
            with self.guard():
                self._run.release()

    def _progress(self) -> None:
        if self._is_on:
            self._on_progress()


def _takes_a_closure(optimizer: Optimizer) -> bool:
    return list(inspect.signature(type(optimizer).step).parameters)[1:2] in (["closure"], ["args"])


def _is_inner_step() -> bool:
    """Whether the hook that asks is for a step inside another, as with `super().step()`."""
    wrapper = sys._getframe(2).f_code
    return sum(frame.f_code is wrapper for frame in frames()) > 1

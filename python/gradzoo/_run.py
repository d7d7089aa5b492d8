"""One process's training: it takes the backward passes and the steps, and has each tensor judged where it belongs."""

import contextlib
import weakref
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from . import _measure, _native
from ._calls import Calls
from ._clipping import Clipping
from ._inventory import Inventory, leaves
from ._loose import Loose
from ._stepped import ByWeights, Part, Verdict, groups_of, in_turn, members_of
from ._surveys import Surveys
from ._ties import Ties

# A search for new modules takes a tenth of a second, and a script may make a layer in every step.
MOST_SEARCHES = 16


@dataclass
class Stepper:
    """An optimizer that has stepped. It gets a further part when further parameters of it begin to train."""

    optimizer: weakref.ref[Optimizer]
    parts: list[Part] = field(default_factory=list)
    known: WeakIdKeyDictionary = field(default_factory=WeakIdKeyDictionary)
    woken: set[str] = field(default_factory=set)
    steps: int = 0


class Run:
    def __init__(self, options: _native.Options, folder: Path | None = None) -> None:
        """The ranks of one job share a `folder`."""
        self.ties, self.clipping = Ties(), Clipping()
        # Of the optimizer that has taken the most.
        self.steps = 0
        self.passes = 0
        # Whether something may have failed since it was last cleared.
        self.has_news = False
        self._options = options
        self._inventory, self._calls = Inventory(is_of_a_script=folder is not None), Calls()
        self.surveys = Surveys(options, self._inventory, folder)
        self._loose, self._resting = Loose(options), self.surveys.resting
        self._steppers: list[Stepper] = []
        self._by_weights: list[ByWeights] = []
        self._finished: list[Verdict] = []
        # The tensors that are in a part, or are known not to be checked.
        self._placed: WeakIdKeyDictionary = WeakIdKeyDictionary()
        self._judged: set[str] = set()
        self._unchecked: dict[str, dict[str, None]] = {}
        self._passes_at_step = self._searches = self._named = 0
        self._has_optimizer_steps = self._has_retired = False
        # The steps of all optimizers, where those that follow one backward pass count as one.
        self._all_steps = 0

    @contextlib.contextmanager
    def backward(self, losses: Iterable[torch.Tensor]) -> Iterator[None]:
        self._end_steps_by_weights()
        self.passes += 1
        if self.passes == self._passes_at_step + 1:
            self.clipping.on_backward()
        has_grown = self.ties.has_new_parameters and self._searches < MOST_SEARCHES
        if has_grown or self.passes.bit_count() == 1:
            self.ties.has_new_parameters, self._searches = False, self._searches + has_grown
            self._find(leaves(losses))
        loose = [(tensor, _stamp(tensor)) for tensor in self._inventory.trainable() if tensor not in self._placed]
        with contextlib.ExitStack() as stack:
            for part in self._parts():
                stack.enter_context(part.backward())
            yield
        for own in self._by_weights:
            own.after_backward()
        self._see_loose([tensor for tensor, stamp in loose if _stamp(tensor) != stamp])

    def before_step(self, optimizer: Optimizer) -> None:
        stepper, groups = self._stepper(optimizer), groups_of(optimizer)
        self._has_optimizer_steps = True
        self._survey()
        for part in list(stepper.parts):
            part.before_step(groups)
            if woken := [name for name in part.native.woken() if name not in stepper.woken]:
                stepper.woken.update(woken)
                self._leave_unchecked("the first steps of the tensors that began to train late", woken)
                stepper.parts.append(
                    Part(self._options, self._inventory, [part.tensors[name] for name in woken], self.passes)
                )
                stepper.parts[-1].before_step(groups)

    def after_step(self, optimizer: Optimizer, searches: bool) -> None:
        stepper = self._stepper(optimizer)
        stepper.steps += 1
        self._count_step(max(self.steps, stepper.steps))
        for part in stepper.parts:
            part.last = self.passes
            self.has_news |= part.native.after_step(searches)
            if part.native.is_looking() and not self._inventory.has_compiled_modules:
                entries = {name: self._inventory.entries[part.tensors[name]] for name in part.native.unreached()}
                self._calls.follow({name: entry.layer for name, entry in entries.items()})

    def skip(self, optimizer: Optimizer) -> None:
        """Takes a step that a loss scaler has skipped."""
        for part in self._stepper(optimizer).parts:
            self.has_news |= part.native.skip()

    def release(self) -> None:
        """Ends the parts whose optimizer or model is gone, so that their tensors can go too."""
        for stepper in list(self._steppers):
            is_gone = stepper.optimizer() is None
            for part in [own for own in stepper.parts if is_gone or own.is_reshaped()]:
                stepper.parts.remove(part)
                self._retire(part)
                for tensor in part.tensors.values():
                    stepper.known.pop(tensor, None)
            if is_gone:
                self._steppers.remove(stepper)
        for own in [own for own in self._by_weights if own.is_gone() or own.part.is_reshaped()]:
            self._by_weights.remove(own)
            self._retire(own.part)

    def _retire(self, part: Part) -> None:
        self._finished.append(part.verdict(part.native.cell()) if part.is_reshaped() else self._last_verdict(part))
        self._has_retired = True
        others = {name for own in self._parts() for name in own.tensors}
        for name in part.tensors.keys() - others:
            self._placed.pop(part.tensors[name], None)

    def _last_verdict(self, part: Part) -> Verdict:
        is_last = part.last == self._passes_at_step
        return part.verdict(part.native.finish(is_last and _native.is_abandoned(part.last, self.passes - part.last)))

    def cell(self, label: str) -> _native.Cell:
        """What is sure so far."""
        # An average of the weights may be updated only now and then, and its statistics look like a fault until it is.
        resting = [self._resting.cell()] if self.steps >= self._options.patience else []
        return self._join(label, [part.verdict(part.native.cell()) for part in self._parts()], resting, [])

    def finish(self, label: str) -> _native.Cell:
        self._calls.stop()
        self.release()
        self._end_steps_by_weights()
        self._take_up_changed(is_over=True)
        self._loose.judge(self._held(), self._all_steps, is_over=True)
        unchecked = self.surveys.finish()
        if names := [name for name in self._loose.unjudged() if name not in self._judged]:
            self._leave_unchecked("the tensors that had a gradient only briefly, and are in no step", names)
        verdicts = [self._last_verdict(part) for part in self._parts()]
        return self._join(label, verdicts, [self._resting.cell(), *self._judge_patterns()], unchecked)

    def close(self) -> None:
        self._calls.stop()

    def _parts(self) -> list[Part]:
        return [part for stepper in self._steppers for part in stepper.parts] + [own.part for own in self._by_weights]

    def _find(self, tensors: list[torch.Tensor]) -> None:
        self._inventory.find(tensors)
        if len(self._inventory.names) == self._named:
            return
        self._named = len(self._inventory.names)
        self.surveys.find_rank()
        for tensor, entry in list(self._inventory.entries.items()):
            if tensor in self._placed:
                continue
            if self._options.ignores(entry.name):
                self._set_aside("the tensors that are ignored", tensor)
            elif entry.is_sharded or not _measure.is_whole(tensor):
                self._set_aside("the tensors that are sharded, quantised or without values", tensor)
            else:
                self._resting.offer(tensor, entry)
        known = len(self.ties.broken)
        self.ties.compare(self._inventory)
        self.has_news |= len(self.ties.broken) > known

    def _stepper(self, optimizer: Optimizer) -> Stepper:
        """That of this optimizer, with a part for each of its parameters that the script lets train."""
        stepper = next((own for own in self._steppers if own.optimizer() is optimizer), None)
        if stepper is None:
            stepper = Stepper(weakref.ref(optimizer))
            self._steppers.append(stepper)
        active = [own for own in members_of(optimizer) if own.requires_grad or own.grad is not None]
        if new := [tensor for tensor in active if tensor not in stepper.known]:
            self._find(new)
            for tensor in new:
                stepper.known[tensor] = True
                if self._is_stale(tensor):
                    self._set_aside("the tensors that an optimizer has and no module does", tensor)
            if part := self._part_of(new):
                stepper.parts.append(part)
        return stepper

    def _is_stale(self, tensor: torch.Tensor) -> bool:
        """Whether it is left over from a layer that was replaced after the optimizer was made."""
        entry = self._inventory.entries[tensor]
        return entry.layer is None and entry.name.startswith("tensor") and tensor.grad is None

    def _part_of(self, tensors: list[torch.Tensor]) -> Part | None:
        """For those of the tensors that can be judged and should train."""
        chosen = []
        for tensor in tensors:
            name = self._inventory.entries[tensor].name
            if self._placed.get(tensor, True) and self._options.expects(name) is not False and tensor.numel():
                self._placed[tensor] = True
                self._judged.add(name)
                self._loose.remove(tensor)
                self._resting.remove(tensor)
                chosen.append(tensor)
        return Part(self._options, self._inventory, chosen, self.passes) if chosen else None

    def _set_aside(self, reason: str, tensor: torch.Tensor) -> None:
        self._placed[tensor] = False
        self._resting.remove(tensor)
        self._leave_unchecked(reason, [self._inventory.entries[tensor].name])

    def _leave_unchecked(self, reason: str, names: list[str]) -> None:
        self._unchecked.setdefault(reason, {}).update(dict.fromkeys(names))

    def _see_loose(self, reached: list[torch.Tensor]) -> None:
        self._take_up_changed(is_over=False)
        for tensor in reached:
            name = self._inventory.entries[tensor].name
            if tensor not in self._placed and self._options.expects(name) is not False:
                self._resting.remove(tensor)
                self._loose.see(tensor, name, self.passes, self._all_steps)
        # The tensors of an optimizer that is gone may have a new one.
        if self._has_retired and reached:
            self._inventory.find_optimizers()
        if self.passes.bit_count() == 1 or (self._has_retired and reached):
            self._has_retired = False
            self._loose.note_held(self._held())
        if self._loose.are_due(self._all_steps):
            self._take_up_changed(is_over=True)
            self._loose.judge(self._held(), self._all_steps, is_over=False)
            self.has_news = True

    def _take_up_changed(self, is_over: bool) -> None:
        changed = self._loose.take_changed(is_over)
        if self._has_optimizer_steps:
            for tensor in changed:
                self._set_aside("the tensors that the script changes without an optimizer", tensor)
        elif changed:
            # The loop updates the weights itself, so all that can train in these models should.
            roots = {id(root): root for root in (self._inventory.entries[tensor].root for tensor in changed)}
            models = [own for own, entry in self._inventory.parameters() if id(entry.root) in roots]
            if part := self._part_of([own for own in models if own.requires_grad and own not in self._placed]):
                self._by_weights.append(ByWeights(part, changed, list(filter(None, roots.values()))))
                if not is_over:
                    self._by_weights[-1].after_backward()

    def _held(self) -> list[torch.Tensor]:
        return [tensor for optimizer in self._inventory.optimizers for tensor in members_of(optimizer)]

    def _end_steps_by_weights(self) -> None:
        stepped = [own for own in self._by_weights if own.has_stepped()]
        for own in stepped:
            own.part.last = self.passes
            self.has_news |= own.end_step()
        if stepped and not self._has_optimizer_steps:
            self._count_step(self.steps + 1)
            self._survey()

    def _count_step(self, steps: int) -> None:
        self.steps = steps
        if self.passes > self._passes_at_step:
            self._all_steps += 1
            self._calls.end_step()
        self._passes_at_step = self.passes
        idle = self.clipping.most_idle
        self.clipping.on_step()
        self.has_news |= idle < self.clipping.most_idle <= self._options.patience

    def _survey(self) -> None:
        if self.surveys.is_due(self._all_steps):
            trained = {name: tensor for part in self._parts() for name, tensor in part.tensors.items()}
            statistics = [own for own, entry in self._inventory.entries.items() if entry.is_statistic]
            self.surveys.take(self._all_steps, trained, [own for own in statistics if own not in self._placed])
            self.has_news = True

    def _judge_patterns(self) -> list[_native.Cell]:
        names = self._inventory.names
        if not names:
            return []
        seen = self._judged.union(self._loose.names(), *self._unchecked.values())
        missed = {entry.name: own for own, entry in self._inventory.parameters() if entry.name not in seen}
        resting = set(self._resting.names())
        expected = [
            name for name in sorted(missed.keys() | resting) if self._options.expects(name) and name not in seen
        ]
        trainable = [name for name, tensor in missed.items() if tensor.requires_grad and name not in resting]
        if idle := [name for name in trainable if name not in expected]:
            self._leave_unchecked("the tensors that require a gradient, get none and are in no step", idle)
        return [
            _native.untracked(self._options, [name for name in expected if name not in trainable]),
            _native.unmoved(self._options, {name: False for name in expected if name in trainable}),
            *(_native.Cell.unmatched(pattern) for pattern in self._options.unmatched(list(names))),
        ]

    def _join(
        self, label: str, verdicts: list[Verdict], cells: list[_native.Cell], unchecked: list[str]
    ) -> _native.Cell:
        options = self._options
        ties = {one: other for one, other in self.ties.broken.items() if not any(map(options.ignores, [one, other]))}
        whole = [
            _native.broken_ties(options, ties),
            _native.drifted(options, self.surveys.drifted()),
            _native.idle_clips(options, self.clipping.most_idle),
        ]
        counted = [f"{what}: {len(names)}, first `{next(iter(names))}`" for what, names in self._unchecked.items()]
        parts = [*in_turn([*self._finished, *verdicts, self._loose.verdict()]), *cells, *whole]
        return _native.Cell.of_process(label, parts, self._calls.found, unchecked + counted)


def _stamp(weight: torch.Tensor) -> tuple[int, int] | None:
    return None if weight.grad is None else _measure.stamp(weight.grad)

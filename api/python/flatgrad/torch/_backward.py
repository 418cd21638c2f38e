"""Runs PyTorch's own backward pass over a tape, and notes each gradient that it passes on.

Only a gradient's summary is kept, unless the debugger will ask for its elements.
"""

from __future__ import annotations

import functools
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from flatgrad._recorded import Departure, Origin, Summary
from flatgrad.torch import _departures
from flatgrad.torch._memory import Edge, Value
from flatgrad.torch._places import refusal
from flatgrad.torch._steps import Custom, Step
from flatgrad.torch._tape import Tape
from flatgrad.torch._tensors import as_real, summarise


@dataclass(eq=False)
class Gradient:
    of: Value
    summary: Summary
    tensor: Tensor | None
    step: Step | None = None  # Whose partner gave it.
    is_kept: bool = False

    def release(self) -> None:
        if not self.is_kept:
            self.tensor = None


class Partner(NamedTuple):
    step: Step
    is_sum: bool
    inputs: list[Gradient | None]
    outputs: list[Gradient | None]


@dataclass
class Verdicts:
    """On the gradients of one step."""

    is_judged: bool = False  # It is left to finite differences.
    right: list[int] = field(default_factory=list)
    departures: list[Departure] = field(default_factory=list)
    blame: Origin | None = None  # A line that is at fault in the step's place.


def _is_bad(gradients: Sequence[Gradient | None]) -> bool:
    return any(gradient is not None and gradient.summary.non_finite for gradient in gradients)


def _keep(gradients: Sequence[Gradient | None]) -> None:
    for gradient in gradients:
        if gradient is not None:
            gradient.is_kept = True


def _operands_of(node: Any, step: Step) -> list[int | None]:
    """For each of the node's edges, the step's input that it leads to."""
    unmatched = list(step.edges)
    operands: list[int | None] = []
    for following, number in node.next_functions:
        is_leaf = type(following).__name__ == "AccumulateGrad"
        edge = (id(following.variable), 0) if is_leaf else (following, number)
        if following is not None and edge not in unmatched:
            words = f"{node.name()} stands for several ops, and so cannot be captured."
            raise refusal(step.origin, words)
        operands.append(None if following is None else unmatched.index(edge))
        if following is not None:
            unmatched[unmatched.index(edge)] = None
    return operands


class BackwardPass:
    def __init__(self, tape: Tape, steps: Sequence[Step], keeps_bad: bool) -> None:
        """With `keeps_bad`, it keeps all that is needed to follow a NaN among the gradients."""
        self.partners: list[Partner] = []
        self.totals: dict[Value, Gradient] = {}
        self.verdicts: dict[Step, Verdicts] = {}
        # A step for each value whose hook changed its gradient.
        self.hooked: dict[Value, Step] = {}
        self.is_whole = True
        self.owners = tape.owners()
        self._keeps_bad = keeps_bad
        self._hooks = defaultdict(list)
        for hook in tape.hooks:
            if hook.value.edge is not None:
                self._hooks[hook.value.edge].append(hook)
        self._terms: dict[Edge, list[Gradient]] = {}
        self._running: Step | None = None
        self._upstreams: Sequence[Tensor | None] = ()
        self._nodes = {step: node for step in steps if (node := self._node_of(step)) is not None}
        # For each step that has a node, the operands that its gradients go to.
        self.reached = {step: _operands_of(node, step) for step, node in self._nodes.items()}

    def _own_edges(self, step: Step) -> list[Edge | None]:
        return [
            y.edge
            if y.edge and self.owners[y.edge] is y and not isinstance(y.edge[0], int)
            else None
            for y in step.outputs
        ]

    def _node_of(self, step: Step) -> Any:
        return next((edge[0] for edge in self._own_edges(step) if edge is not None), None)

    def run(
        self, seeds: Sequence[tuple[Tensor, Value, Tensor]], wrt: Sequence[tuple[Tensor, Value]]
    ) -> None:
        """From each end with its value and upstream, to each leaf with its value."""
        if not seeds or not wrt:
            return
        for _, value, upstream in seeds:
            self._add_term(value.edge, upstream, None)
        handles = []
        for step, node in self._nodes.items():
            handles.append(node.register_prehook(functools.partial(self._before, step)))
            handles.append(node.register_hook(functools.partial(self._after, step)))
        ends, _, upstreams = zip(*seeds, strict=True)
        try:
            # An earlier graph of the caller's may hang on this one.
            gradients = torch.autograd.grad(
                ends, [leaf for leaf, _ in wrt], upstreams, retain_graph=True, allow_unused=True
            )
        except Exception as error:
            if self._running is None or isinstance(error, MemoryError | torch.OutOfMemoryError):
                raise
            return self._note_failure(self._running, error)
        finally:
            for handle in handles:
                handle.remove()
        for (leaf, value), gradient in zip(wrt, gradients, strict=True):
            if leaf.grad is not None:  # A Function's backward has run the engine once more.
                gradient = leaf.grad if gradient is None else gradient + leaf.grad
                self._add_term(value.edge, leaf.grad, None)
            if total := self._total(value.edge, gradient):
                total.release()

    def _gradient(self, of: Value, tensor: Tensor, step: Step | None) -> Gradient:
        gradient = Gradient(of, summarise(as_real(tensor)), tensor.detach(), step)
        gradient.is_kept = self._keeps_bad and _is_bad([gradient])
        return gradient

    def _add_term(self, edge: Edge | None, tensor: Tensor, step: Step | None) -> Gradient:
        assert edge is not None
        term = self._gradient(self.owners[edge], tensor, step)
        self._terms.setdefault(edge, []).append(term)
        return term

    def _add_partner(self, partner: Partner) -> None:
        self.partners.append(partner)
        if self._keeps_bad and _is_bad(partner.outputs):
            _keep(partner.inputs)

    def _total(self, edge: Edge | None, tensor: Tensor | None) -> Gradient | None:
        """From the terms that have met in a value, to what its hooks have made of their sum."""
        if edge is None or tensor is None:
            return None
        value, terms = self.owners[edge], self._terms.pop(edge, [])
        hook = next((hook for hook in self._hooks.get(edge, ()) if hook.before is not None), None)
        last = next((term.step for term in reversed(terms) if term.step is not None), None)
        if len(terms) == 1:
            total = terms[0]
        else:
            total = self._gradient(value, tensor if hook is None else hook.before, last)
            if last is not None:
                self._add_partner(Partner(last, True, [*terms], [total]))
            for term in terms:
                term.release()
        if hook is not None:
            hooked = Value(value.alias, value.memory, value.version)
            step = Step(op="hook", origin=hook.origin, inputs=[value], outputs=[hooked])
            self.hooked[value], self.totals[hooked] = step, total
            departure = _departures.between(0, tensor, hook.before, "A hook has changed it.")
            self.verdicts[step] = Verdicts(departures=[departure] if departure else [])
            total.tensor, changed = hook.before, self._gradient(value, tensor, step)
            self._add_partner(Partner(step, False, [total], [changed]))
            total = changed
        total.tensor = tensor.detach()
        self.totals[value] = total
        return total

    def _before(self, step: Step, upstreams: Sequence[Tensor | None]) -> None:
        self._running = step
        if step.is_users:  # Its backward may write into them.
            self._upstreams = [None if each is None else each.clone() for each in upstreams]

    def _after(
        self, step: Step, results: Sequence[Tensor | None], given: Sequence[Tensor | None]
    ) -> None:
        self._running = None
        as_given = self._upstreams if step.is_users else given
        edges = self._own_edges(step)
        upstreams = [None if edge is None else as_given[edge[1]] for edge in edges]
        totals = [self._total(*pair) for pair in zip(edges, upstreams, strict=True)]
        if not any(totals):
            return
        spoilt = self._spoilt_terms(given) if step.is_users else []
        gradients: list[Tensor | None] = [None] * len(step.inputs)
        for index, result in zip(self.reached[step], results, strict=True):
            if index is not None and (result is not None or isinstance(step, Custom)):
                gradients[index] = (
                    torch.zeros_like(step.inputs[index].alias) if result is None else result
                )
        terms = [
            None if gradient is None else self._add_term(edge, gradient, step)
            for edge, gradient in zip(step.edges, gradients, strict=True)
        ]
        if any(terms):
            self._add_partner(Partner(step, False, totals, terms))
            self.verdicts[step] = self._verdicts_on(step, upstreams, gradients, spoilt)
        if step.is_users:
            _keep(totals)
        for total in totals:
            if total is not None:
                total.release()

    def _spoilt_terms(self, given: Sequence[Tensor | None]) -> list[Gradient]:
        """Other values' gradients that share their memory with an upstream that has changed."""
        changed = {
            now.untyped_storage()._cdata
            for now, before in zip(given, self._upstreams, strict=True)
            if now is not None and _departures.between(0, now, before, "") is not None
        }
        if not changed:
            return []
        # The engine has a copy of any sum, and of what has reached a leaf.
        lone = [
            terms[0]
            for (node, _), terms in self._terms.items()
            if len(terms) == 1 and not isinstance(node, int)
        ]
        return [
            t for t in lone if t.tensor is not None and t.tensor.untyped_storage()._cdata in changed
        ]

    def _verdicts_on(
        self,
        step: Step,
        upstreams: Sequence[Tensor | None],
        gradients: Sequence[Tensor | None],
        spoilt: Sequence[Gradient],
    ) -> Verdicts:
        if spoilt:
            words = (
                "Its backward writes into the upstream gradient, which is another value's gradient "
                "too. Clone it first."
            )
            first = next(index for index, each in enumerate(gradients) if each is not None)
            return Verdicts(departures=[Departure(first, words, "overwritten_upstream")])
        right, departures = _departures.of_step(step, upstreams, gradients)
        if departures:
            write = _departures.overwrite_of(step)
            return Verdicts(departures=departures, blame=write and write.origin)
        return Verdicts(is_judged=True) if step.is_users else Verdicts(right=right)

    def _note_failure(self, step: Step, error: Exception) -> None:
        self.is_whole = False
        said = str(error).partition(" Hint: ")[0].strip()
        operands = [index for index in self.reached[step] if index is not None]
        words = f"Its backward raises {type(error).__name__}: {said}"
        pattern, blame = "raises", None
        if found := re.search(r"invalid gradient at index (\d+).*shape", said):
            pattern, named = "wrong_shape", self.reached[step][int(found[1])]
            operands = operands if named is None else [named]
        elif "modified by an inplace operation" in said and (
            write := _departures.overwrite_of(step)
        ):
            pattern, blame = "overwritten", write.origin
            words = f"{_departures.saved_by(step)} PyTorch's backward pass stops there."
        self.verdicts[step] = Verdicts(
            departures=[Departure(operands[0], words, pattern)], blame=blame
        )

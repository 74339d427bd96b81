"""Derives the backward pass from the forward one, with one rule for each primitive."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

from darknet_py.plan import primitives as p
from darknet_py.plan.fusion import count_readers
from darknet_py.plan.loops import within_limits
from darknet_py.plan.tensor import Buffer, Tensor


def backward_pass(
    forward: Sequence[p.Primitive], trained: Iterable[Tensor], first_layer: int, remakes: bool = True
) -> list[p.Primitive]:
    """Adds the deltas of the `trained` parameters to the same places in the array "pending".

    Nothing is computed for a tensor that depends on none of them, nor before `first_layer`. With `remakes`, some
    activations are made again rather than kept.
    """
    forward = [op for op in forward if op.layer >= first_layer]
    deltas = Deltas(forward, trained, remakes)
    for op in reversed(forward):
        deltas.layer = op.layer
        if rule := _RULES.get(type(op)):
            rule(deltas, op)
        elif any(map(deltas.get, op.outputs())):
            raise NotImplementedError(f"Layer {op.layer} needs the gradient of {type(op).__name__}, which has no rule.")
    return deltas.ops


class Deltas:
    """The delta of each buffer. The first contribution overwrites it, and later ones add."""

    def __init__(self, forward: Sequence[p.Primitive], trained: Iterable[Tensor], remakes: bool) -> None:
        self.ops: list[p.Primitive] = []
        self.layer = -1
        self.of = {t.buffer: Buffer(t.buffer.size, "pending", t.buffer.start) for t in trained}
        self.shared: set[Buffer] = set()  # deltas with several owners, none of which may write to them
        self.wanted = set(self.of)
        for op in forward:
            if any(tensor.buffer in self.wanted for tensor in op.inputs()):
                self.wanted.update(tensor.buffer for tensor in op.outputs())
        self.readers = count_readers(op for op in forward if not isinstance(op, p.NormCoefficients))
        self.sums = {op.y.buffer for op in forward if isinstance(op, p.Convolve)}
        self.activations = {
            op.y: op for op in forward if remakes and isinstance(op, p.Activate) and op.x.buffer in self.sums
        }

    def emit(self, op: p.Primitive) -> None:
        op.layer = self.layer
        self.ops.append(op)

    def wants(self, tensor: Tensor | None) -> bool:
        return tensor is not None and tensor.buffer in self.wanted

    def get(self, tensor: Tensor) -> Tensor | None:
        return replace(tensor, buffer=self.of[tensor.buffer]) if tensor.buffer in self.of else None

    def target(self, tensor: Tensor) -> tuple[Tensor, Tensor | None]:
        """Where a contribution to the tensor's delta goes, and what must be added to it."""
        old = self.get(tensor)
        if old and old.buffer not in self.shared:
            return old, old
        fresh = Tensor.new(tensor.buffer.size)
        self.of[tensor.buffer] = fresh.buffer
        view = replace(tensor, buffer=fresh.buffer)
        if tensor.whole:
            return view, old
        self.emit(p.Contract(fresh, replace(fresh, buffer=old.buffer)) if old else p.Contract(fresh, None, scale=0.0))
        return view, view

    def accumulator(self, tensor: Tensor) -> Tensor:
        """The tensor's delta, ready to be added to."""
        delta, addend = self.target(tensor)
        if addend != delta:
            self.emit(p.Contract(delta, addend, scale=1.0 if addend else 0.0))
        return delta

    def add(self, tensor: Tensor | None, a: Tensor, b: Tensor | None = None, scale: float = 1.0) -> None:
        """Contributes scale * sum(a * b). Where that is a mere copy, `a` itself becomes the delta."""
        if tensor is None or not self.wants(tensor):
            return
        same = replace(a, buffer=tensor.buffer) == tensor and a.whole and tensor.whole
        if same and b is None and scale == 1 and tensor.buffer not in self.of:
            self.of[tensor.buffer] = a.buffer
            self.shared.add(a.buffer)
        else:
            delta, addend = self.target(tensor)
            for op in within_limits(p.Contract(delta, a, b, scale, addend)):
                self.emit(op)

    def scratch(self, tensor: Tensor) -> Tensor:
        return replace(tensor, buffer=Buffer(tensor.buffer.size))


def _is_worth_remaking(maker: p.Activate, reader: p.Convolve) -> bool:
    """If that costs less than a trip through memory, or the map is large for the work that is done on it."""
    cheap = maker.function in ("linear", "leaky") and not maker.pooled
    return cheap or reader.weights.shape[2] == 1 or reader.window.stride_x > 1


def _convolve(d: Deltas, op: p.Convolve) -> None:
    if (dy := d.get(op.y)) and d.wants(op.weights):
        x, maker = op.x, d.activations.get(op.x)
        if maker and d.readers[x.buffer] == 1 and _is_worth_remaking(maker, op):
            d.emit(replace(maker, y=(x := d.scratch(x))))
        d.emit(p.ConvolveBackwardWeights(x, dy, d.accumulator(op.weights), op.window))
    if dy and d.wants(op.x):
        dx, addend = d.target(op.x)
        d.emit(p.ConvolveBackwardData(dy, op.weights, dx, op.window, addend))


def _deconvolve(d: Deltas, op: p.ConvolveBackwardData) -> None:
    if (delta := d.get(op.dx)) and d.wants(op.weights):
        d.emit(p.ConvolveBackwardWeights(delta, op.dy, d.accumulator(op.weights), op.window))
    if delta and d.wants(op.dy):
        result, addend = d.target(op.dy)
        d.emit(p.Convolve(delta, op.weights, result, op.window, addend=addend))


def _activate(d: Deltas, op: p.Activate) -> None:
    if not (dy := d.get(op.y)):
        return
    gamma, shift = (op.norm.gamma, op.norm.beta) if op.norm else (None, op.shift)
    dgamma, dshift = (d.accumulator(t) if t and d.wants(t) else None for t in (gamma, shift))
    dx = None
    if op.function == "linear" and not (op.norm or op.pooled):
        d.add(op.x, dy)
    elif d.wants(op.x):
        # A convolution's sums are not needed again, so their delta replaces them while they are in cache.
        dx = op.x if op.x.buffer in d.sums and d.readers[op.x.buffer] == 1 else d.scratch(op.x)
    if dx or dgamma or dshift:
        d.emit(p.ActivateBackward(op, dy, dx, dgamma, dshift))
    if dx:
        d.add(op.x, dx)


def _pool(d: Deltas, op: p.Pool) -> None:
    if dy := d.get(op.y):
        op.chosen = Tensor.new(*op.y.shape)
        dx, addend = d.target(op.x)
        d.emit(p.PoolBackward(dy, op.chosen, dx, op.window, addend))


def _contract(d: Deltas, op: p.Contract) -> None:
    if dy := d.get(op.y):
        d.add(op.a, dy, op.b, op.scale)
        d.add(op.b, dy, op.a, op.scale)
        if op.addend != op.y:
            d.add(op.addend, dy)


def _dropout(d: Deltas, op: p.Dropout) -> None:
    if dy := d.get(op.y):
        d.emit(p.Dropout(dy, dx := d.scratch(dy), op.seed, op.probability))
        d.add(op.x, dx)


def _redirect(d: Deltas, op: p.Redirect) -> None:
    if not (delta := d.get(op.y)):
        return
    del d.of[op.y.buffer]
    if op.function != "linear":
        d.emit(p.Contract(scaled := d.scratch(delta), delta, scale=1 / op.limit))
        d.emit(p.Activate(scaled, delta := d.scratch(delta), op.function))
    d.add(op.to, delta, op.factor, op.limit)


# No delta reaches the others. Softmax's is redirected to the logits, and Activate's rule covers its norm.
_RULES: dict[type, Callable[[Deltas, Any], None]] = {
    p.Convolve: _convolve,
    p.ConvolveBackwardData: _deconvolve,
    p.Activate: _activate,
    p.Pool: _pool,
    p.Contract: _contract,
    p.Dropout: _dropout,
    p.Redirect: _redirect,
    p.Seed: lambda d, op: d.add(op.x, op.delta, scale=op.scale),
}

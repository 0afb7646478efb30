"""Seeded random graphs give the same results fused and unfused, from poisoned memory."""

import collections
import random

import pytest

import graphconv as gcv
from graphconv.core.dtypes import DType
from graphconv.graph import snapshot
from graphconv.graph.decomposing import cast
from graphconv.planning import passes
from graphconv.verification.measurement import measure_error
from tests.harness import assert_matches_reference, assert_within, normal, run_poisoned
from tests.marks import quick

SEEDS = range(40)
# Each convolution may err by 1e-5, and a path has several.
TOLERANCE = 1e-4
MODES = ("constant", "reflect", "replicate", "circular")


class RandomGraph:
    """Each step reads earlier values, most often the latest, so there are chains, branches and dead ends."""

    def __init__(self, seed, steps=24):
        self.random, self.g = random.Random(seed), gcv.Graph()
        self.space = self.random.choice([(12,), (6, 8), (6, 8), (4, 4, 4)])
        self.batch = self.random.choice([1, 2])
        self.inputs, self.weights, self.constants = {}, {}, 0
        self.values = [self.input(channels) for channels in (8, self.random.choice([3, 16]))]
        makers = [getattr(self, name) for name in dir(self) if name.startswith("make_")] + [
            self.make_conv
        ] * 3
        for _ in range(steps):
            self.values.append(self.random.choice(makers)(self.pick()))
        for index, value in enumerate([*self.values[-3:], *self.random.sample(self.values, 2)]):
            self.g.output(f"y{index}", value)

    def input(self, channels):
        name, channels_last = f"x{len(self.inputs)}", self.random.random() < 0.5
        self.inputs[name] = normal((self.batch, channels, *self.space), seed=len(self.inputs))
        return self.g.input(name, self.inputs[name].shape, channels_last=channels_last)

    def constant(self, *shape, scale=1.0, shift=0.0):
        self.constants += 1
        return self.g.constant(
            f"c{self.constants}", normal(shape, scale=scale, seed=self.constants) + shift, dtype="float32"
        )

    def pick(self, accepts=lambda value: True):
        fitting = [value for value in self.values if accepts(value)]
        return fitting[-1] if self.random.random() < 0.6 else self.random.choice(fitting)

    def per_channel(self, x):
        return self.constant(x.shape[1], *[1] * len(self.space), scale=0.3, shift=1)

    def make_conv(self, x):
        shape = (self.random.choice([8, 8, 16, 5]), x.shape[1], *[3] * len(self.space))
        if shape not in self.weights or self.random.random() < 0.6:
            self.weights[shape] = self.constant(*shape, scale=(x.shape[1] * 3 ** len(self.space)) ** -0.5)
        bias = self.random.choice([None, self.constant(shape[0])])
        if self.random.random() < 0.3:
            return self.g.conv(self.g.pad(x, (2, 0) * len(self.space)), self.weights[shape], bias)
        algorithm = self.random.choice(["auto", "winograd", "implicit_gemm"])
        return self.g.conv(x, self.weights[shape], bias, padding=1, algorithm=algorithm)

    def make_down_and_up(self, x):
        small = self.random.choice([self.g.max_pool, self.g.avg_pool])(x, 2)
        if self.random.random() < 0.5:
            return self.g.interpolate(small, scale_factor=2, mode=self.random.choice(["nearest", "linear"]))
        weight = self.constant(x.shape[1], 8, *[2] * len(self.space), scale=x.shape[1] ** -0.5)
        return self.g.conv_transpose(small, weight, stride=2)

    def make_up_and_down(self, x):
        large = self.make_per_channel(self.g.interpolate(x, scale_factor=2))
        return self.g.avg_pool(self.make_conv(large), 2)

    def make_activation(self, x):
        return self.random.choice([self.g.relu, self.g.silu, self.g.gelu, self.g.leaky_relu])(x)

    def make_twins(self, x):
        return self.g.mul(self.g.sigmoid(x), self.g.sigmoid(x))

    def make_residual(self, x):
        return self.g.add(x, self.random.choice([value for value in self.values if value.shape == x.shape]))

    def make_per_channel(self, x):
        return self.random.choice([self.g.add, self.g.mul])(*self.random.sample([x, self.per_channel(x)], 2))

    def make_batch_norm(self, x):
        mean, variance, weight = (self.constant(x.shape[1], scale=0.1, shift=shift) for shift in (0, 1, 1))
        return self.g.batch_norm(x, mean, variance, weight)

    def make_group_norm(self, x):
        return self.g.group_norm(x, self.random.choice([1, x.shape[1]]), eps=0.1)

    def make_cat(self, x):
        parts = [
            x,
            *(self.pick(lambda value: value.shape[1] <= 32) for _ in range(self.random.choice([0, 1]))),
        ]
        parts.append(
            self.random.choice([self.make_conv, self.make_activation])(self.random.choice(self.values[:4]))
        )
        return self.g.cat(self.random.sample(parts, len(parts)), dim=1)

    def make_dense_block(self, x):
        parts = [x]
        for _ in range(3 if x.shape[1] <= 32 else 1):
            parts.append(self.make_conv(self.g.cat(parts, dim=1)))
        return parts[-1]

    def make_longer(self, x):
        """Along a spatial axis, by a part that is known or by padding, and then cut to size again."""
        axis, mode = self.random.randrange(2, len(x.shape)), self.random.choice(MODES)
        if self.random.random() < 0.5:
            longer = self.g.cat(
                [self.g.slice(self.pick(lambda v: v.shape == x.shape), axis, -2), x], dim=axis
            )
        else:
            longer = self.g.pad(x, (0, 0) * (len(x.shape) - 1 - axis) + (1, 1), mode=mode)
        return self.g.slice(self.make_conv(longer), axis, 2)

    def make_replicated(self, x):
        large = self.g.pad(self.g.interpolate(x, scale_factor=2), (1, 1) * len(self.space), mode="replicate")
        weight = self.constant(8, x.shape[1], *[3] * len(self.space), scale=(9 * x.shape[1]) ** -0.5)
        return self.g.avg_pool(self.g.conv(large, weight), 2)

    def make_causal(self, x):
        """The last frames are kept, as they are for a video's next chunk."""
        frames = self.g.tanh(self.g.add(x, x))
        self.g.output(f"kept{len(self.values)}", self.g.slice(frames, 2, -2))
        return self.g.slice(self.make_conv(self.g.cat([self.g.slice(x, 2, None, 2), frames], dim=2)), 2, 2)

    def make_gate(self, x):
        means = self.g.flatten(self.g.adaptive_avg_pool(x, 1), start_dim=1)
        weight = self.constant(x.shape[1], x.shape[1], scale=x.shape[1] ** -0.5)
        gate = self.g.sigmoid(self.g.linear(means, weight))
        return self.g.mul(x, self.g.reshape(gate, (*gate.shape, *[1] * len(self.space))))

    def make_shift(self, x):
        if x.shape[1] > 1 and self.random.random() < 0.5:
            return self.g.pad(x, (0, 0) * len(self.space) + (-1, 1))
        return self.g.pad(x, (1, -1), mode=self.random.choice(["reflect", "circular"]))

    def make_embedding(self, x):
        embedding = self.constant(self.batch, x.shape[1], *[1] * len(self.space))
        return self.g.group_norm(self.g.add(self.g.reshape(x, x.shape), embedding), 1, eps=0.1)

    def make_formula(self, x):
        wave = self.g.pow(self.g.sin(self.g.mul(self.per_channel(x), x)), 2)
        return self.g.sub(x, self.g.div(wave, self.random.choice([3.0, self.g.exp(self.per_channel(x))])))

    def make_halves(self, x):
        axis = self.random.randrange(1, len(x.shape))
        middle = x.shape[axis] // 2
        if not middle:
            return self.make_activation(x)
        low, high = self.g.slice(x, axis, None, middle), self.g.slice(x, axis, middle, None)
        return self.g.cat([self.g.tanh(high), low], dim=axis)

    def make_some_channels(self, x):
        start = self.random.randrange(min(x.shape[1], 5))
        part = self.g.slice(x, 1, start, None, self.random.choice([1, 1, 2]))
        return self.random.choice([self.make_conv, self.make_group_norm, self.make_down_and_up])(part)

    def make_round_trip(self, x):
        axes = range(len(x.shape))
        last = self.g.permute(x, (0, *axes[2:], 1))
        return self.g.permute(self.g.silu(last), (0, -1, *axes[1:-1]))

    def make_norm_by_hand(self, x):
        g, groups = self.g, self.random.choice([1, x.shape[1], 1 + (x.shape[1] % 2 == 0)])
        rows = g.reshape(x, (self.batch, groups, -1))
        centred = g.sub(rows, g.mean(rows, 2, keepdim=True))
        deviation = g.sqrt(g.add(g.var(rows, 2, correction=self.random.choice([0, 1])), 0.1))
        normed = g.div(centred, g.reshape(deviation, (self.batch, groups, 1)))
        return self.make_per_channel(g.reshape(normed, x.shape))

    def make_norm_of_channels(self, x):
        """Of the positive ones, which both of their readers can find for themselves."""
        g, positive = self.g, self.g.relu(x)
        length = g.sqrt(g.add(g.sum(g.mul(positive, x), 1, keepdim=True), 0.1))
        return g.div(g.add(positive, x), g.expand(length, x.shape))

    def make_perceptron(self, x):
        g, channels = self.g, x.shape[1]
        last = g.movedim(x, 1, -1)
        rows = g.reshape(g.rms_norm(last, (channels,), eps=0.1), (-1, channels))
        product = g.matmul(rows, self.constant(channels, channels, scale=channels**-0.5))
        return g.add(x, self.make_per_channel(g.movedim(g.reshape(product, last.shape), -1, 1)))

    def make_shuffle(self, x):
        """The axes are split and mixed at random, and the shape is as before."""
        shape = [part for size in x.shape[1:] for part in ((2, size // 2) if size % 2 == 0 else (size,))][:7]
        value = self.g.reshape(x, (self.batch, *shape[:-1], -1))
        value = self.g.permute(value, (0, *self.random.sample(range(1, len(shape) + 1), len(shape))))
        if self.random.random() < 0.3:
            value = self.g.mul(value, self.constant(*value.shape[-2:], scale=0.3, shift=1))
        return self.random.choice([self.make_per_channel, self.make_residual])(self.g.reshape(value, x.shape))

    def make_wide_copy(self, x):
        name = f"x{len(self.inputs)}"
        self.inputs[name] = normal(x.shape, "float16", seed=len(self.inputs))
        wide = cast(self.g, self.g.input(name, x.shape, "float16"), DType.FLOAT32)
        return self.g.add(x, self.random.choice([self.make_round_trip, self.make_norm_by_hand])(wide))


@pytest.fixture(autouse=True)
def _small_tensors_count(monkeypatch):
    monkeypatch.setattr(passes.concatenation, "BYTES_PER_NODE", 0)


def assert_fusion_changes_nothing(seed, device):
    case = RandomGraph(seed)
    fused, unfused = (
        run_poisoned(gcv.plan(case.g, device=device, fuse=fuse), case.inputs, device)
        for fuse in (True, False)
    )
    assert_matches_reference(case.g, unfused, case.inputs, TOLERANCE)
    for name, expected in unfused.items():
        assert fused[name].strides == expected.strides
        assert_within(measure_error(fused[name], expected), TOLERANCE)


@pytest.mark.parametrize("seed", quick(10, SEEDS))
def test_fusion_changes_nothing(seed):
    assert_fusion_changes_nothing(seed, "cpu")


@pytest.mark.gpu
@pytest.mark.parametrize("seed", SEEDS[:2])
def test_fusion_changes_nothing_on_a_gpu(seed):
    assert_fusion_changes_nothing(seed, "cuda")


def test_the_seeds_give_every_pass_something_to_do():
    def described(program):
        return [repr(operation) for operation in program.operations]

    changed = collections.Counter()
    for seed in SEEDS:
        program = snapshot(RandomGraph(seed).g)
        for rewrite in passes.FUSED:
            before, program = program, rewrite(program)
            changed[rewrite.__name__] += described(before) != described(program)
    assert min(changed.values()) >= 2, changed


@pytest.mark.slow
def test_thousands_of_operations_need_no_recursion():
    graph = gcv.Graph()
    value = x = graph.input("x", (1, 8, 4, 4))
    for _ in range(1500):
        value = graph.cat([graph.add(graph.relu(value), x)], dim=1)
    graph.output("y", value)
    assert len(gcv.plan(graph, device="cpu", fuse=False)._schedule.nodes) == 4500
    assert len(gcv.plan(graph, device="cpu")._schedule.nodes) < 100

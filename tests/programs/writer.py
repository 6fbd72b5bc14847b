"""The Hypothesis strategy for programs. PyTorch runs each line as it is written, so that the next
one knows the shapes, and so that few programs are refused.
"""

import contextlib
import functools
import math
import re
import warnings

import torch
from hypothesis import strategies as st

from tests.ops.running import LAYOUTS, storage_of
from tests.oracle import dtype_name
from tests.programs.grammar import BROADCASTS, FAMILIES, LAYERS, WORDS, WRITES
from tests.programs.running import REFUSALS, Given, Program, scope_for

# A program draws its sizes from one of these, and its float types from one of those.
SIZES = [(2, 3), (8,), (4, 8, 2), (1, 3, 5), (2, 4), (1, 2, 8), (3, 4, 7), (0, 2, 3, 4)]
WIDE_SIZES = [(64, 72, 1), (16, 17, 24)]  # these reach the CPU's C++ kernels
FLOATS = [
    ("float64",),
    ("float32",),
    ("float32", "float64"),
    ("float64", "float32"),
    ("float32", "bfloat16"),
    ("float32", "float16", "float64"),
]
COARSEST_FIRST = "bfloat16", "float16", "float32", "float64"
FAMILY_SHARES = [*FAMILIES, "views", "layers", "writes", "writes"]
OPENINGS = ["arithmetic", "broadcasts", "layers", "views"]
MOST_ELEMENTS, LARGEST_VALUE, ATTEMPTS = 20_000, 300, 4


class Unsuitable(Exception):
    """A line is of no use for these tensors."""


def broadcasts_to(shape, target):
    pairs = zip(shape[::-1], target[::-1], strict=False)
    return len(shape) <= len(target) and all(size in (1, wanted) for size, wanted in pairs)


def overlaps_itself(x):
    """PyTorch lets some writes to such a tensor pass, with no defined result. minifw refuses."""
    places = torch.zeros((), dtype=torch.int64)
    for size, stride in zip(x.shape, x.stride(), strict=True):
        places = places[..., None] + torch.arange(size) * stride
    return places.unique().numel() < places.numel()


class Blanks:
    """Fills in one line about the tensor `a`. A cached blank is the same all along the line."""

    def __init__(self, writer, a):
        self.writer, self.choose, self.a = writer, writer.choose, a
        self.tensor = writer.scope[a]
        self.shape, self.type = tuple(self.tensor.shape), dtype_name(self.tensor)
        self.dtype = f"lib.{self.type}"

    def __getitem__(self, name):
        if name in WORDS:
            return self.choose(WORDS[name])
        value = getattr(self, name)
        return value() if callable(value) else value

    def length(self, dim):
        if not -len(self.shape) <= dim < len(self.shape):
            raise Unsuitable
        return self.shape[dim]

    # Dimensions and sizes

    @functools.cached_property
    def size(self):
        return self.choose(self.writer.sizes)

    @functools.cached_property
    def dim(self):
        return self.other_dim()

    def other_dim(self):
        rank = max(len(self.shape), 1)
        return self.choose([*range(rank), *range(-rank, 0)])

    def order(self):
        left = list(range(len(self.shape)))
        return tuple(left.pop(self.choose(range(len(left)))) for _ in self.shape)

    def dims(self):
        return self.order()[: self.choose([1, 2])]

    def regrouped(self):
        count, sizes = math.prod(self.shape), []
        for _ in range(self.choose([1, 0, 2])):
            sizes.append(self.choose([x for x in (*self.writer.sizes, 1) if x and count % x == 0]))
            count //= sizes[-1]
        return (*sizes, -1)

    def width(self):
        return self.length(-1)

    def float(self):
        return f"lib.{self.choose(self.writer.floats)}"

    # Other operands

    def within(self, shape):
        kept = shape[self.choose([0, 0, *range(len(shape) + 1)]) :]
        return tuple(self.choose([size, size, size, 1]) for size in kept)

    @functools.cached_property
    def b(self):
        """It broadcasts with `a`."""

        def fits(x):
            pairs = zip(x.shape[::-1], self.shape[::-1], strict=False)
            return all(one == other or 1 in (one, other) for one, other in pairs)

        return self.writer.operand(fits, self.within(self.shape))

    @functools.cached_property
    def part(self):
        """It broadcasts to the shape of `a`."""
        fresh = self.within(self.shape)
        return self.writer.operand(lambda x: broadcasts_to(x.shape, self.shape), fresh)

    def separate_part(self):
        if storage_of(self.writer.scope[self.part]) == storage_of(self.tensor):
            raise Unsuitable
        return self.part

    def made(self):
        """`a`, if it is no view of a leaf, which only PyTorch refuses to reshape in place."""
        if self.tensor._is_view() and self.tensor._base.is_leaf:
            raise Unsuitable
        return self.a

    def twin(self):
        return self.exactly(self.shape)

    def exactly(self, shape, **options):
        def fits(x):
            return (x.shape, x.dtype) == (shape, self.tensor.dtype)

        return self.writer.operand(fits, shape, self.type, **options)

    def mask(self):
        return self.writer.given(self.within(self.shape), "bool")

    def matrix(self):
        return self.exactly((self.size, self.width()), scale=max(self.width(), 1) ** -0.5)

    def filters(self):
        if 0 in (self.size, *self.shape[-3:]):
            raise Unsuitable
        return self.exactly((self.size, self.length(-3), 3, 2), scale=0.2)

    def bias(self):
        return self.exactly((self.size,))

    def gain(self):
        return self.exactly((self.width(),))

    def several(self):
        """`a`, for a group norm. PyTorch refuses one value, and with none its gradient is NaN."""
        if math.prod(self.shape) < 2:
            raise Unsuitable
        return self.a

    def per_channel(self):
        return self.exactly((self.length(1),))

    # Indices

    def indices(self, shape, size, low=0):
        if not size:
            raise Unsuitable
        return self.writer.given(shape, "int64", indices=(low, size))

    def rows(self):
        return self.indices((self.size,), self.length(self.dim))

    def every_row(self):
        return self.indices((self.length(self.dim),), self.length(self.dim))

    def places(self):
        return self.indices(self.shape, self.length(self.dim))

    def distinct_places(self):
        self.length(self.dim)
        return self.writer.given(self.shape, "int64", distinct_along=self.dim)

    def ids(self):
        return self.indices((2, self.size), self.length(0))

    def classes(self):
        return self.indices((math.prod(self.shape[:-1]),), self.width())

    def slices(self):
        return self.subscript(None)

    def key(self):
        shapes = [(self.size,), (self.size,), (2, 1)]
        return self.subscript(lambda size: self.indices(self.choose(shapes), size, -size))

    def distinct_key(self):
        """Which of two values for one place is stored is not defined."""
        return self.subscript(lambda size: self.writer.given((size,), "int64", distinct_along=0))

    def subscript(self, index_for):
        """With `index_for`, at least one item is a tensor."""
        self.length(0)
        count, from_end = self.choose(range(1, len(self.shape) + 1)), self.choose([False, True])
        indexed, items = self.choose(range(count)), ["..."] * from_end
        for position, size in enumerate(self.shape[-count:] if from_end else self.shape[:count]):
            item = self.choose([":", "1:", "::2", ":-1", "0", "-1", "1::2", "None, :", "1:3", ""])
            if size < 2 and item[:1] in ("1", ":"):
                item = ":"
            if index_for and (position == indexed or not item):
                item = index_for(size)
            items.append(item or ":")
        self.last_subscript = ", ".join(items)
        return self.last_subscript

    def picked(self):
        """Values for the subscript before it."""
        shape = tuple(eval(f"{self.a}[{self.last_subscript}]", self.writer.scope).shape)
        return self.exactly(self.within(shape))


class Writer:
    def __init__(self, random, sizes):
        self.choose = random.choice
        self.sizes, self.floats = self.choose(sizes), self.choose(FLOATS)
        self.may_be_refused = self.choose([False] * 7 + [True])
        self.has_hook_on_a_view, self.untracked = False, set()
        self.givens, self.lines, self.templates, self.names = [], [], [], []
        self.scope = scope_for(torch, "cpu")
        shape = tuple(self.choose(self.sizes) for _ in range(self.choose([2, 3, 2, 3, 1, 4])))
        while math.prod(shape) > MOST_ELEMENTS:
            shape = shape[1:]
        self.given(shape, self.floats[0], is_argument=True, history="leaf")
        if shape and shape[0] and self.choose([False] * 4 + [True]):
            base = self.given(shape, self.floats[0])
            view = base + self.choose(
                ["[...]", "[-1]", "[1:]", ".transpose(0, -1)", ".detach()", ""]
            )
            self.given(shape, self.floats[0], is_argument=True, view=view)

    def given(self, shape, dtype, **facts):
        """Name a new tensor from outside the step."""
        is_argument = facts.setdefault("is_argument", self.choose([False, True]))
        if "float" in dtype:
            computed = "computed" if is_argument else "leaf"
            facts.setdefault("history", self.choose(["leaf", "leaf", "leaf", None, computed]))
        layouts = LAYOUTS[:-1] if "distinct_along" in facts else LAYOUTS
        layout = self.choose([None] * 5 + [*layouts]) if math.prod(shape) else None
        name = f"{'x' if is_argument else 'w'}{len(self.givens)}"
        self.givens.append(given := Given(name, shape, dtype, layout=layout, **facts))
        self.scope[name] = given.tensors(torch, "cpu", self.scope)[0]
        if "float" in dtype:
            self.names.insert(0, name)
        return name

    def operand(self, fits, shape, dtype=None, **options):
        earlier = [name for name in self.names if fits(self.scope[name])]
        if earlier and self.choose([True, True, False]):
            return self.choose(earlier[::-1])
        return self.given(shape, dtype or self.choose(self.floats), **options)

    def subject(self, is_written):
        """Mostly a recent value, so that lines build on each other."""
        names = self.names
        if self.choose([True] * 5 + [False]):
            tracked = [x for x in names if self.scope[x].requires_grad]
            names = [x for x in tracked if not (is_written and self.scope[x].is_leaf)] or names
        return self.choose(names[::-1][: self.choose([1, 2, 4, len(names)])])

    def add_line(self):
        """Return whether PyTorch accepts the program so far."""
        self.untracked.update(x for x in self.names if not self.scope[x].requires_grad)
        family = FAMILIES[self.choose(FAMILY_SHARES if self.lines else OPENINGS)]
        for _ in range(ATTEMPTS):
            template, name = self.choose(family), f"v{len(self.lines)}"
            before = list(self.givens), list(self.names)
            with contextlib.suppress(Unsuitable, *REFUSALS):
                subject = self.subject(family is WRITES)
                line = template.format_map(Blanks(self, subject))
                if family is BROADCASTS and self.casts_an_expanded_operand(line):
                    line = f"({line}).contiguous()"
                line = line if family is WRITES else f"{name} = {line}"
                if family is WRITES and self.may_seem_a_leaf(subject) and "no_grad" not in line:
                    line = f"renew({subject}); {line}"
                is_accepted = self.accepts(line, template, name, subject)
                if is_accepted or self.may_be_refused:
                    self.lines.append(line)
                    self.templates.append(template)
                    self.names += [name] * (is_accepted and family is not WRITES)
                    return is_accepted
            self.givens, self.names = before
            if family is WRITES:
                self.start_again()
        return True

    def accepts(self, line, template, name, subject):
        if template.startswith("mixed") and "bfloat16" not in self.floats:
            raise Unsuitable
        if template in LAYERS and not self.scope[subject].is_floating_point():
            raise Unsuitable
        if template in WRITES and self.has_hook_on_a_view:
            raise Unsuitable  # PyTorch would drop the hook
        if "halve_" in template and self.scope[subject]._is_view() and self.scope[subject]._version:
            raise Unsuitable  # likewise, for the views of it that the write has made it renew
        if "complex" in template and not self.scope[subject].numel():
            raise Unsuitable  # PyTorch's backward may refuse the strides of an empty gradient
        try:
            exec(line, self.scope)
            if template in WRITES:
                if overlaps_itself(self.scope[subject]):
                    raise Unsuitable
                self.try_backward()
        except NotImplementedError:  # PyTorch lacks a kernel, which is no refusal
            raise Unsuitable from None
        except REFUSALS as refusal:
            if "with a bool tensor" in str(refusal):
                raise Unsuitable from None  # minifw subtracts it as 0 or 1
            return False
        if template in WRITES and self.renews_a_view_of_an_expanded_leaf(subject):
            raise Unsuitable
        kept = [x for x in self.givens if not (x.is_argument or x.history)]
        if any(self.scope[x.name].requires_grad for x in kept):
            raise Unsuitable  # its history would reach from one call into the next
        for x in map(self.scope.get, self.names if template in WRITES else [name]):
            if (
                x.numel() > MOST_ELEMENTS
                or x.ndim > 5
                or not (x.double().abs() < LARGEST_VALUE).all()
            ):
                raise Unsuitable
        self.has_hook_on_a_view |= "halve_" in template and self.scope[subject]._is_view()
        return True

    def casts_an_expanded_operand(self, line):
        """On the CPU, PyTorch casts it into a dense copy, whose strides the result then takes."""
        operands = [self.scope[name] for name in re.findall(r"\b[xwv]\d+", line)]
        return len({x.dtype for x in operands}) > 1 and any(0 in x.stride() for x in operands)

    def may_seem_a_leaf(self, subject):
        """To PyTorch, a view from before its base had a history is one, until it is next used."""
        return subject in self.untracked and self.scope[subject].requires_grad

    def renews_a_view_of_an_expanded_leaf(self, subject):
        """After a write, PyTorch spreads such a view's gradient over the leaf's repeated rows."""
        leaves = [self.scope[x.name] for x in self.givens if x.layout == "expanded" and x.history]
        return storage_of(self.scope[subject]) in map(storage_of, leaves)

    def try_backward(self):
        tracked = [x for x in map(self.scope.get, self.names) if x.requires_grad]
        torch.autograd.backward([x.sum() for x in tracked], retain_graph=True)

    def start_again(self):
        """Undo a write."""
        for x in self.givens:
            self.scope[x.name] = x.tensors(torch, "cpu", self.scope)[0]
        exec("\n".join(self.lines), self.scope)

    def ending(self):
        """A loss with uneven gradients for the values that no line uses, and a way to use it."""
        made = [x for x in self.names if x.startswith("v")] or self.names
        unused = [x for x in made if sum(x in line for line in self.lines) < 2]
        terms = []
        for name in dict.fromkeys([made[-1], *unused[-3:], self.choose(made)]):
            shape = tuple(self.scope[name].shape)
            upstream = Given(f"up_{name}", shape, self.floats[0], scale=0.3)
            self.givens.append(upstream)
            terms.append(f"({name} * {upstream.name}).sum()")
        lines = [f"loss = {' + '.join(terms)}"]
        is_tracked = any(self.scope[x].requires_grad for x in made if f"({x} *" in lines[0])
        if (
            is_tracked
            and not re.search(NO_PENALTY, str(self.lines))
            and self.choose([False] * 5 + [True])
        ):
            lines += PENALTY
        if is_tracked and self.choose([False, True, True]):
            lines.append("loss.backward()")
            weights = [x for x in self.givens if x.history and not x.is_argument]
            for x in (x for x in weights[:2] if x.layout != "expanded"):
                lines.append(self.choose(UPDATES).format(w=x.name))
        results = [self.choose(made) + self.choose([".detach()", ".detach()", ""]) for _ in "12"]
        return [*lines, f"return [{', '.join(['loss', *results[: self.choose([0, 1, 2])]])}]"]


# Whether a second derivative passes a hook again depends on what each op saves, and PyTorch's is
# NaN where a length is zero.
NO_PENALTY = r"halve_|\.std\(|\.norm"
PENALTY = [
    "(slope,) = lib.autograd.grad(loss, x0, create_graph=True, allow_unused=True)",
    "loss = loss if slope is None else loss + slope.sin().sum() * 0.1",
]
UPDATES = [
    "{w}.grad is None or {w}.detach().sub_({w}.grad.tanh(), alpha=0.1)",
    "with lib.no_grad(): {w}.grad is None or {w}.sub_({w}.grad.tanh() * 0.1); {w}.grad = None",
]


@st.composite
def programs(draw, sizes=SIZES):
    with warnings.catch_warnings(action="ignore"):
        writer = Writer(draw(st.randoms()), sizes)
        for _ in range(writer.choose(range(3, 15))):
            if not writer.add_line():
                break
        lines = writer.lines + writer.ending()
    floats = {*writer.floats, *(dtype_name(writer.scope[x]) for x in writer.names)}
    precision = min(floats.intersection(COARSEST_FIRST), key=COARSEST_FIRST.index)
    return Program(writer.givens, lines, writer.templates, precision)

import collections
import enum
import itertools
import math
import operator

import pytest

from tests.patches.python.programs import X, caught, expressions, whole

Point = collections.namedtuple("Point", "x y")


class Extras(enum.Flag):
    SCALE = 1
    SHIFT = 2


class Kind(str, enum.Enum):
    CONV = "conv"
    ATTN = "attn"

    def shout(self):
        return self.value.upper()


test_operations = expressions(
    lambda x, names: (bin(5), hex(5), oct(5), ascii("é"), hash(3), int.from_bytes(b"a", "big")),
    lambda x, names: list(map(str.upper, names)),
    lambda x, names: ({1}.issubset({1, 2}), {1}.isdisjoint({2}), slice(1, None).indices(4)),
    lambda x, names: (operator.countOf(names, "a"), operator.indexOf(names, "b"), min([], default=1)),
    lambda x, names: (Point(x, 2)._replace(y=3), Point(1, x)._asdict(), Point._make([x, 2])),
    lambda x, names: (caught(lambda: int("z"), ValueError), caught(lambda: names[7], IndexError)),
    lambda x, names: (caught(lambda: x.shape[3], IndexError), caught(lambda: math.sqrt(-1), ValueError)),
    call=[["a", "b", "a"]],
)

test_iterators = expressions(
    lambda x: list(itertools.starmap(operator.mul, [(x, 2), (x, 3)])),
    lambda x: (list(itertools.takewhile(lambda n: n < 2, [1, 2, 1])), list(itertools.pairwise([1, x, 3]))),
    lambda x: (
        list(itertools.dropwhile(lambda n: n < 2, [1, 2, 1])),
        list(itertools.compress([x, 2], [1, 0])),
    ),
    lambda x: list(itertools.filterfalse(lambda n: n < 2, [1, 2])),
    lambda x: (list(itertools.permutations([1, 2, x], 2)), list(itertools.product([x, 2], repeat=2))),
    lambda x: list(itertools.combinations_with_replacement([x, 2], 2)),
    lambda x: (
        operator.itemgetter(0, 1)([x, 2]),
        operator.attrgetter("ndim")(x),
        operator.methodcaller("sum")(x),
    ),
    lambda x: list(map(operator.mul, filter(lambda t: t.ndim == 1, [x, x.sum(), -x]), (2, 3))),
    lambda x: ([*filter(None, [0, 1, 2])], list(zip(filter(lambda n: n, [0, 1]), "ab"))),  # noqa: B905
)

test_enums = expressions(
    lambda x: ([kind.value for kind in Kind], len(Kind), Kind.CONV in Kind, Kind("attn"), Kind.ATTN.shout()),
    lambda x: (Extras(3), Extras.SHIFT in Extras(3), Kind.CONV.upper()),
    lambda x: caught(lambda: Kind("pool"), ValueError),
)


@whole(Extras.SCALE | Extras.SHIFT, Extras.SHIFT)
def test_flag_membership(x, extras):
    return x * 2 if Extras.SCALE in extras else x + 1


@whole([3, 1, 2], [1, 5, 2])
def test_list_methods_write_to_the_callers_list(x, sizes):
    sizes.sort(reverse=True)
    sizes.remove(1)
    return x * sizes[0] * sizes.count(2)


@pytest.mark.torch("2.6-2.16")
@whole()
def test_other_containers(x):
    queue, recent = collections.deque([x, 2, 3], maxlen=3), collections.OrderedDict(a=x, b=2)
    queue.rotate(1)
    recent.move_to_end("a")
    return list(queue), recent.popitem(last=False), recent, x + X


@pytest.mark.torch("2.5-2.14, 2.16")
@whole()
def test_a_table_of_translations(x):
    return x + 1, "ab".translate(str.maketrans("a", "b"))

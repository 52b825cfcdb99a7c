"""Random chains of launches with different tiles, loops, aliasing and dynamic sizes: fused, apart, and in bands."""

from chain_steps import MODELS, STEPS

import corelane as cl
import corelane.tile as T
from fuzz.cases import Array, Case, indented, listed
from fuzz.choices import Choices, part

LAYERS = 5


class ChainCase(Case):
    def check(self, **settings):
        may_stream = "for layer" not in self.source and "'h100'" not in self.source
        for fuse in (True, False, "space")[: 2 + may_stream]:
            super().check(fuse=fuse, **settings)

    def run_model(self, arguments):
        self.scope(self.source, T=T, **MODELS)["kernel"](*arguments)

    def run(self, arguments, settings):
        names, settings = self.scope(self.source, T=T, **STEPS), dict(settings)
        fuse, on_cpu = settings.pop("fuse"), settings.get("target") in ("host", "interpreter")
        settings |= {"mapping": names["MAPPING"] | {"fuse": fuse}, "mesh": names["MESH"] if on_cpu else None}
        kernel = T.jit(names["kernel"], **settings | {"check": False})
        if fuse and settings.get("check", True):
            verdict = cl.check(kernel, *arguments)
            if verdict.error:
                raise verdict.error
            assert verdict.status == "proved", verdict.reason
        kernel(*arguments)


class Writer:
    def __init__(self, draw):
        self.draw, self.unit = draw, draw.pick(1, 2, 4)
        self.shape = tuple(self.unit * draw.pick(4, 8, 6, 12, 2) - draw.pick(0, 0, 0, 1) for _ in range(2))
        self.aliased, self.dynamic = draw.pick("", "", "", "x", "out"), draw.chance(0.25)
        self.defined = ["x", "y", "out"]

    def _memory(self, name):
        return self.aliased or name if name == "y" else name

    @part
    def step(self, layer):
        draw, src = self.draw, self.draw.pick(*self.defined[::-1], self.defined[-1])
        tile = tuple(self.unit * draw.pick(2, 1, 4, 3) for _ in range(2))
        kind = draw.pick("shift", "shift", "multiply", "multiply", "move", "turn", "project", "gather", "patch", "top")
        others = [name for name in self.defined if self._memory(name) != self._memory(src)]
        old = draw.pick(*others) if kind in ("patch", "top") or draw.chance(0.3) else None
        dst, other = old or "new", draw.pick(*self.defined)
        by = draw.pick((0, 0), (0, 0), (1, 0), (0, -1), (-tile[0], tile[1]), (0, 3))
        calls = {
            "shift": f"shift({src}, {other}, {dst}, {tile}, {by})",
            "multiply": f"multiply({src}, w, {layer}, {dst}, {tile}, {self.unit * draw.pick(2, 1, 4)})",
            "project": f"project({src}, w, {layer}, {dst}, {tile})",
            "gather": f"gather({src}, table, {dst}, {tile})",
            "top": f"raise_top({src}, {dst}, {tile})",
        }
        call = calls.get(kind, f"{kind}({src}, {dst}, {tile})")
        if old:
            return [call]
        name = draw.pick("a", "b", "c")
        self.defined = [*(each for each in self.defined if each != name), name]
        return ["new = fresh(x)", call, f"{name} = new"]

    @part
    def piece(self):
        draw = self.draw
        if not draw.chance(0.25):
            return self.step(draw.below(LAYERS))
        body = [line for _ in draw.repeats(0.5, 3, least=1) for line in self.step(draw.pick("layer", "4 - layer", 0))]
        return indented(f"for layer in range({draw.between(3, LAYERS)}):", body)

    def write(self):
        draw, (rows, columns) = self.draw, self.shape
        body = [line for _ in draw.repeats(0.5, 4, least=1) for line in self.piece()]
        body += [f"shift({self.defined[-1]}, out, out, {(2 * self.unit,) * 2}, (0, 0))"]
        mapping = {"grid": draw.pick((2, 2), (1, 3), (3, 2), (2, 4), (1, 1), (5, 4))}
        switches = ("blocked", "share", "resident", "split", "forward", "exchange")
        mapping |= {name: draw.pick(False, True) for name in switches if draw.chance(0.15)}
        height = "T.dynamic('m')" if self.dynamic else rows
        types = [f"{name}: T.Tensor(({height}, {columns}))" for name in ("x", "out", "y")]
        types += [f"w: T.Tensor({(LAYERS, columns, columns)})", f"table: T.Tensor(({height},), 'int32')"]
        lines = [f"MAPPING, MESH = {mapping}, {draw.pick('n150', None, 'n150', 'h100')!r}"]
        arrays = [Array(name, "float32", self.shape) for name in ("x", "out")]
        arrays += [Array("y", "float32", self.shape, same_as=self.aliased)]
        arrays += [Array("w", "float32", (LAYERS, columns, columns)), Array("table", "int32", (rows,))]
        return "\n".join([*lines, *indented(f"def kernel({listed(types)}):", body)]) + "\n", tuple(arrays)


def _write(draw):
    return Writer(draw).write()


def random_case(seed):
    return ChainCase.written(_write, Choices(seed))

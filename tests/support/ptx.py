"""Runs the PTX of one cluster in NumPy, by the rules of NVIDIA's PTX manual. It shares no code with rnnkit.

This reaches what Pallas's interpreter cannot: addresses, register layouts, barriers and remote writes. Warps
run in a random order and asynchronous writes land late, so a missing barrier shows. It knows only the
instructions that the kernels use. It is no GPU: caches and memory fences are not modelled.
"""

import dataclasses
import operator
import re

import ml_dtypes
import numpy as np

LANES, WARPS = np.arange(32), 4
SHARED_START, SHARED_END = 1024, 1024 + 227 * 1024
TYPES = {
    "pred": np.bool_,
    "f16": np.float16,
    "bf16": ml_dtypes.bfloat16,
    **{
        f"{kind}{bits}": np.dtype(f"{code}{bits // 8}")
        for kind, code in ("bu", "uu", "si")
        for bits in (16, 32, 64)
    },
    "f32": np.float32,
}
ARITHMETIC = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "abs", "xor")},
    **{
        "and": operator.and_,
        "or": operator.or_,
        "not": operator.invert,
        "min": np.minimum,
        "max": np.maximum,
    },
    **{"shl": operator.lshift, "shr": operator.rshift, "rem": np.fmod, "ex2": np.exp2, "tanh": np.tanh},
    **dict.fromkeys(("fma", "mad"), lambda a, b, c: a * b + c),
    **dict.fromkeys(("mov", "cvta"), lambda a: a),
    "rsqrt": lambda a: 1 / np.sqrt(a),
    "bfe": lambda a, start, length: (a >> start) & ((1 << length) - 1),
}
NO_EFFECT = (
    "fence",
    "prefetch",
    "ldmatrix",
    "wgmma.fence",
)  # The compiler leaves one ldmatrix whose result is dead.


def parse(text):
    """A list of `(guard, opcode, operands)`, with the target of each branch as an index."""
    body = re.sub(r"//.*|\.loc\s.*", "", text[text.index("{", text.index(".entry")) :].split(".file")[0])
    # A wait is a loop in a scope of its own, with labels that repeat. Here it blocks instead.
    body = re.sub(r"\{[^{}]*?LAB_WAIT:\s*(mbarrier\S+)\s+\w+,([^;]*;)[^{}]*\}", r"\1 \2", body)
    body = re.sub(r"\{ \.reg \.pred p; setp\.ne\.b32 p, 1, 0; (wgmma.*;) \}", r"\1", body)
    code, labels = [], {}
    for label, guard, opcode, rest in re.findall(
        r"([$\w]+):\s|(?:@(!?%\w+)\s+)?([.\w][.\w:]*)([^;]*);", body
    ):
        if label:
            labels[label] = len(code)
        elif not opcode.startswith("."):
            code.append((guard, opcode, re.findall(r"\[.*?\]|\{.*?\}|[^\s,]+", rest)))
    return [(guard, op, [labels[args[0]]] if op.startswith("bra") else args) for guard, op, args in code]


def swizzled(addresses):
    return addresses ^ ((addresses >> 7 & 7) << 4)


@dataclasses.dataclass
class Barrier:
    arrivals: int
    arrived: int = 0
    bytes_due: int = 0
    phase: int = 0

    def update(self, arrivals=0, bytes_due=0):
        self.arrived, self.bytes_due = self.arrived + arrivals, self.bytes_due + bytes_due
        assert self.arrived <= self.arrivals, "too many arrivals"
        if self.arrived == self.arrivals and not self.bytes_due:
            self.arrived, self.phase = 0, self.phase + 1


class Block:
    def __init__(self, rank):
        self.rank, self.memory, self.barriers = (
            rank,
            np.full(SHARED_END, 0xFF, np.uint8),
            {},
        )  # NaN in every type.
        self.warps = []

    def alive(self):
        assert not all(warp.done for warp in self.warps), "used the memory of a block that has ended"
        return self


class Cluster:
    def __init__(self, text, arrays, matrix, index, seed):
        """`arrays` are what the parameters point to, and `matrix` is what the tensor map describes."""
        size = re.search(r"\.reqnctapercluster (\d+)", text)
        self.code, self.arrays, self.matrix, self.index = parse(text), arrays, matrix, index
        self.blocks = [Block(rank) for rank in range(int(size[1]) if size else 1)]
        self.in_flight, self.random = [], np.random.default_rng(seed)
        for block in self.blocks:
            block.warps = [Warp(self, block, number) for number in range(WARPS)]
        self.warps = [warp for block in self.blocks for warp in block.warps]

    def run(self):
        running = {warp: warp.run() for warp in self.warps}
        ready = dict.fromkeys(running, lambda: True)
        haste = {warp: self.random.random() ** 4 + 1e-3 for warp in running}  # Some warps lag far behind.
        while running:
            runnable = [warp for warp in running if ready[warp]()]
            if self.in_flight and (not runnable or self.random.random() < 0.2):
                self.in_flight.pop(self.random.integers(len(self.in_flight)))()
                continue
            assert runnable, "deadlock"
            warp = max(runnable, key=lambda warp: haste[warp] * self.random.random())
            with np.errstate(all="ignore"):
                ready[warp] = next(running[warp], None)
            if warp.done:
                del running[warp]
        assert not self.in_flight, "the kernel ended with writes in flight"


class Warp:
    """Each register is 32 unsigned 64-bit numbers. An instruction is the method named by its first word."""

    def __init__(self, cluster, block, number):
        self.cluster, self.block, self.number, self.done = cluster, block, number, False
        self.meetings, self.unfinished, self.active = {"block": 0, "cluster": 0}, [[]], np.ones(32, bool)
        special = {
            "%tid.x": 32 * number + LANES,
            "%cluster_ctaid.x": block.rank,
            "%ctaid.x": cluster.index * len(cluster.blocks) + block.rank,
            **dict.fromkeys(("%cluster_ctaid.y", "%cluster_ctaid.z"), 0),
            "%cluster_nctaid.x": len(cluster.blocks),
            "%cluster_nctaid.y": 1,
        }
        self.registers = {
            name: np.broadcast_to(value, 32).astype(np.uint64) for name, value in special.items()
        }

    def run(self):
        """Yields, before each access that others can see, the condition on which it may go on."""
        counters, code = np.zeros(32, int), self.cluster.code
        while (counter := counters.min()) < len(code):
            if counter != counters.max():  # The few lanes that took a detour catch up with the rest.
                counter = min(set(counters), key=list(counters).count)
            guard, opcode, args = code[counter]
            self.active = counters == counter
            counters += self.active
            if guard:
                self.active &= self.get(guard.lstrip("!"), "pred") != guard.startswith("!")
            name, *words = opcode.split(".")
            if name in ("bra", "ret"):
                counters[self.active] = args[0] if args else len(code)
            elif self.active.any() and not opcode.startswith(NO_EFFECT):
                if "shared" in opcode or name == "wgmma":
                    yield lambda: True
                if condition := getattr(self, f"do_{name}", self.compute)(name, words, *args):
                    yield condition
        self.done = True

    def get(self, operand, kind="u64"):
        if operand in self.registers:
            bits = self.registers[operand]
        elif operand.startswith("["):
            return sum(self.get(part, "s64") for part in operand.strip("[]").split("+"))
        elif parameter := re.search(r"_param_(\d+)$", operand):
            bits = np.full(32, (int(parameter[1]) + 1) << 40, np.uint64)
        else:
            text = operand.replace("0f", "0x", operand.startswith("0f")).removesuffix("U")
            bits = np.full(32, SHARED_START if "shmem" in text else int(text, 0) % 2**64, np.uint64)
        dtype = np.dtype(TYPES[kind])
        return (bits & 1).astype(bool) if kind == "pred" else bits.astype(f"u{dtype.itemsize}").view(dtype)

    def set(self, register, value):
        bits = np.ascontiguousarray(value).view(f"u{value.dtype.itemsize}").astype(np.uint64)
        self.registers[register] = np.where(self.active, bits, self.registers.get(register, bits))

    def gather(self, operand, kind):
        """The bytes of a register, or of a list of them, for each lane."""
        return np.stack([self.get(name, kind) for name in re.findall(r"[^{}\s,]+", operand)], 1).view(
            np.uint8
        )

    def scatter(self, operand, data):
        names = re.findall(r"[^{}\s,]+", operand)
        for name, column in zip(names, data.view(f"u{data.shape[1] // len(names)}").T, strict=True):
            self.set(name, column)

    def compute(self, name, words, target, *sources):
        kind = words[-1]
        if "{" in target + sources[0]:  # A mov that packs or unpacks.
            half = f"b{int(kind[1:]) // 2}"
            return self.scatter(target, self.gather(sources[0], half if "{" in sources[0] else kind))
        values = [self.get(source, kind) for source in sources]
        if "wide" in words or "hi" in words:
            bits = int(kind[1:])
            wide = f"{kind[0]}{2 * bits}"
            product = values[0].astype(TYPES[wide]) * values[1].astype(TYPES[wide])
            if "hi" in words:
                return self.set(target, (product >> bits).astype(TYPES[kind]))
            return self.set(target, product + self.get(sources[2], wide) if name == "mad" else product)
        assert name != "bfe" or kind[0] == "u"
        return self.set(target, ARITHMETIC[name](*values))

    def do_setp(self, _, words, target, a, b):
        self.set(target, getattr(operator, words[0])(self.get(a, words[-1]), self.get(b, words[-1])))

    def do_selp(self, _, words, target, a, b, condition):
        self.set(
            target, np.where(self.get(condition, "pred"), self.get(a, words[-1]), self.get(b, words[-1]))
        )

    def do_cvt(self, _, words, target, *sources):
        dtype = TYPES[words[-2].removesuffix("x2")]
        converted = [self.get(source, words[-1]).astype(dtype) for source in reversed(sources)]
        self.scatter(target, np.stack(converted, 1).view(np.uint8))

    def do_prmt(self, _, words, target, a, b, selector):
        choices = self.get(selector, "s64")[:, None] >> 4 * np.arange(4) & 7
        self.scatter(target, np.take_along_axis(self.gather(f"{a},{b}", "b32"), choices, 1))

    def do_shfl(self, _, words, target, value, other, *__):
        other = self.get(other, "s32")
        self.set(target, self.get(value, "b32")[{"idx": other, "bfly": LANES ^ other}[words[1]]])

    def do_elect(self, _, words, targets, mask):
        self.set(targets.split("|")[1], LANES == 0)

    def locate(self, words, address, size):
        """The memory that an access reaches, and each lane's bytes in it."""
        addresses = self.get(address)
        assert not (addresses % size).any(), "misaligned"
        if "shared" in words:
            return self.block.memory, addresses[:, None] + np.arange(size)
        array = self.cluster.arrays[(addresses[0] >> 40) - 1]
        return array.reshape(-1).view(np.uint8), addresses[:, None] % 2**40 + np.arange(size)

    def do_ld(self, _, words, target, address):
        if words[0].startswith("param"):
            return self.set(target, self.get(address))
        memory, places = self.locate(words, address, int(words[-1][1:]) // 8 * (target.count(",") + 1))
        return self.scatter(target, memory[places])

    def do_st(self, _, words, address, value, barrier=None):
        data = self.gather(value, words[-1])
        if barrier:
            return self.send(
                self.get(address)[:, None] + np.arange(data.shape[1]), data, self.get(barrier)[0]
            )
        memory, places = self.locate(words, address, data.shape[1])
        memory[places[self.active]] = data[self.active]
        return None

    def do_stmatrix(self, _, words, address, values):
        assert "trans" in words
        rows, fragments = self.get(address), self.gather(values, "b32").view(np.uint16)
        for index in range(fragments.shape[1] // 2):
            matrix = np.ascontiguousarray(fragments[:, 2 * index : 2 * index + 2].reshape(8, 8).T)
            self.block.memory[rows[8 * index : 8 * index + 8, None] + np.arange(16)] = matrix.view(np.uint8)

    def do_mapa(self, _, words, target, address, rank):
        self.set(target, self.get(address, "u32") % 2**24 + (self.get(rank, "u32") + 1 << 24))

    def send(self, places, data, barrier, check=lambda: None):
        """An asynchronous write, which counts its bytes off a barrier of the block that it lands in."""
        assert (places >> 24 == barrier >> 24).all(), "the barrier is not in the block written to"
        block = self.cluster.blocks[(barrier >> 24) - 1] if barrier >> 24 else self.block

        def land():
            check()
            block.alive().memory[places % 2**24] = data
            block.barriers[barrier % 2**24].update(bytes_due=-data.size)

        self.cluster.in_flight.append(land)

    def unchanged(self, places):
        """Returns a check that nobody has written to what an asynchronous instruction is still reading."""
        before = self.block.memory[places]

        def check():
            assert (self.block.alive().memory[places] == before).all(), (
                f"{places.min()} was overwritten while being read"
            )

        return check

    def do_cp(self, _, words, target, source, *rest):
        for lane in LANES[self.active]:
            start, barrier = self.get(target)[lane], self.get(rest[-1])[lane]
            if "tensor" in words:  # The map cuts the matrix into 8 by 64 pieces, and its box is 8 of them.
                *_, column, row = (self.get(name, "s32")[lane] for name in re.findall(r"[%\w]+", source))
                tile = self.cluster.matrix[8 * row : 8 * row + 64, 64 * column : 64 * column + 64]
                self.send(swizzled(start + np.arange(8192)), tile.copy().view(np.uint8).ravel(), barrier)
            else:
                span = np.arange(self.get(rest[0], "s32")[lane])
                origin = self.get(source)[lane] + span
                self.send(start + span, self.block.memory[origin], barrier, self.unchanged(origin))

    def do_mbarrier(self, _, words, *args):
        address, *numbers = args[words[0] == "arrive" :]
        address, number = self.get(address)[0], self.get(numbers[0], "s32")[self.active]
        if words[0] == "init":
            self.block.barriers[address] = Barrier(number[0])
        elif words[0] == "arrive":
            counts = (len(number), number.sum()) if "expect_tx" in words else (number.sum(), 0)
            self.block.barriers[address].update(*counts)
        else:
            return lambda: self.block.barriers[address].phase % 2 != number[0]
        return None

    def do_bar(self, *_):
        self.meetings["block"] += 1
        return lambda: all(warp.meetings["block"] >= self.meetings["block"] for warp in self.block.warps)

    def do_barrier(self, _, words):
        if words[1] == "arrive":
            self.meetings["cluster"] += 1
            return None
        return lambda: all(
            warp.meetings["cluster"] >= self.meetings["cluster"] for warp in self.cluster.warps
        )

    def operand(self, descriptor, rows, dtype):
        """Sixteen columns of a matrix in shared memory, whose rows are swizzled in 128 bytes."""
        descriptor = int(self.get(descriptor)[0])
        assert descriptor >> 62 == 1
        start, stride = (descriptor & 0x3FFF) << 4, (descriptor >> 32 & 0x3FFF) << 4
        places = swizzled((start + rows // 8 * stride + rows % 8 * 128)[:, None] + np.arange(32))
        self.unfinished[-1].append(self.unchanged(places))
        return self.block.memory[places].view(dtype)

    def do_wgmma(self, _, words, *args):
        if words[0] == "commit_group":
            self.unfinished.append([])
        elif words[0] == "wait_group":
            while len(self.unfinished) > int(args[0]) + 1:
                for check in self.unfinished.pop(0):
                    check()
        else:
            totals, left, right, _, *settings = args
            assert settings[:2] == ["1", "1"]
            assert set(settings[2:]) == {"0"}, "a transposed operand"
            dtype, columns = TYPES[words[-1]], int(re.search(r"n(\d+)", words[3])[1])

            def positions(count):
                """Of a lane's elements in its warp's 16 rows."""
                element, lane = np.arange(count), LANES[:, None]
                return lane // 4 + 8 * (element // 2 % 2), lane % 4 * 2 + element % 2 + 8 * (element // 4)

            if left.startswith("{"):
                a = np.zeros((16, 16), dtype)
                a[positions(8)] = self.gather(left, "b32").view(dtype)
            else:
                a = self.operand(left, 16 * self.number + np.arange(16), dtype)
            product = (
                a.astype(np.float32) @ self.operand(right, np.arange(columns), dtype).astype(np.float32).T
            )
            total = self.gather(totals, "b32").view(np.float32) + product[positions(columns // 2)]
            self.scatter(totals, total.view(np.uint8))

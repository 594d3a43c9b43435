"""Lowers the text of a kernel to steps. Whatever it does not know is a `NotImplementedError`."""

import re
from pathlib import Path

import numpy as np

from ptx.steps import (
    ABS,
    ADD,
    AND,
    ATOM,
    BALLOT,
    BAR,
    BFE,
    BFI,
    BFLOAT,
    BRA,
    BUTTERFLY,
    CEILING,
    CLZ,
    DIV,
    DOWN,
    EX2,
    EXIT,
    F2F,
    F2I,
    FADD,
    FDIV,
    FENCED,
    FLOAT,
    FLOOR,
    FMA,
    FMAX,
    FMIN,
    FMUL,
    FSETP,
    FSUB,
    GLOBAL,
    I2F,
    INDEXED,
    LG2,
    LOAD,
    MATCH,
    MAX,
    MIN,
    MOV,
    MUL,
    MULHI,
    NEAREST,
    OR,
    POPC,
    PRMT,
    REDUX,
    REM,
    ROUND,
    SELP,
    SETP,
    SHARED,
    SHARED_START,
    SHFL,
    SHL,
    SHR,
    SIGNED,
    SQRT,
    STORE,
    SUB,
    TOWARD_ZERO,
    TRAP,
    UNSIGNED,
    UP,
    WARPBAR,
    XOR,
    Step,
)

_SPECIAL = "%tid.x", "%laneid", "%ctaid.x", "%nctaid.x", "%ntid.x", "%dynamic_smem_size"
_INTEGER = {"mov": MOV, "add": ADD, "sub": SUB, "mul": MUL, "div": DIV, "rem": REM, "min": MIN, "max": MAX}
_INTEGER |= {"abs": ABS, "and": AND, "or": OR, "xor": XOR, "shl": SHL, "shr": SHR, "bfe": BFE, "prmt": PRMT}
_INTEGER |= {"popc": POPC, "clz": CLZ, "selp": SELP}
_FLOATING = {"add": FADD, "sub": FSUB, "mul": FMUL, "div": FDIV, "fma": FMA, "min": FMIN, "max": FMAX}
_FLOATING |= {"ex2": EX2, "lg2": LG2, "sqrt": SQRT}
# Sets of outcomes: less 1, equal 2, greater 4, unordered 8.
_ORDERS = {"lt": 1, "eq": 2, "le": 3, "gt": 4, "ne": 5, "ge": 6}
_ORDERS |= {f"{name}u": bits | 8 for name, bits in _ORDERS.items()} | {"num": 7, "nan": 8}
_ROUNDINGS = {"rni": NEAREST, "rzi": TOWARD_ZERO, "rmi": FLOOR, "rpi": CEILING}
_SHUFFLES = {"up": UP, "down": DOWN, "bfly": BUTTERFLY, "idx": INDEXED}
_MEMORY_HINTS = re.compile(r"volatile|relaxed|weak|gpu|cta|sys|nc|c[agsv]|wb|L[12]::\w+")


class Program:
    """One kernel. Shared memory above a launch's `fence` belongs to the inline PTX of the file `fenced`."""

    def __init__(self, text, fenced=None):
        entry = re.search(r"\.entry (\w+)\((.*?)\)(.*?)^\{$(.*?)^\}$", text, re.S | re.M)
        self.name, self.parameters = entry[1], re.findall(r"\.param \S+ .*?(\w+),?$", entry[2], re.M)
        self.threads = int(re.search(r"\.reqntid (\d+)", entry[3])[1])
        self.slots = {name: n for n, name in enumerate((*_SPECIAL, *self.parameters))}
        self.constants, self.steps, self.places = {}, [], []
        self.symbols = dict.fromkeys(re.findall(r"^\.global .* (assert\w+)\[", text, re.M), 0)
        self.symbols["global_smem"] = SHARED_START
        self.declared = {*self.slots}
        files = {n: Path(name).name for n, name in re.findall(r'\.file\s+(\d+) "(.*)"', text)}
        labels, place = {}, "?"
        for line in entry[4].splitlines():
            line = line.split("//")[0].strip()
            if line.startswith((".loc\t", ".loc ")):
                found = re.findall(r"(?:\.loc|inlined_at)\s+(\d+) (\d+)", line)
                place = " from ".join(f"{files[file]}:{number}" for file, number in found)
            elif line.endswith(":"):
                labels[line[:-1]] = len(self.steps)
            else:
                self.fenced = place.startswith(f"{fenced}:") and line.startswith("{ .reg")
                for statement in filter(None, (each.strip().lstrip("{} \t") for each in line.split(";"))):
                    self._statement(statement)
                    self.places += [f"{place} `{' '.join(statement.split())}`"] * (
                        len(self.steps) - len(self.places)
                    )
        self._statement("trap")  # running off the end
        self.places.append("the end")
        self.code = np.array(
            [s._replace(mode=labels[s.mode]) if s.op == BRA else s for s in self.steps], np.int32
        )

    def _slot(self, name):
        """Of a register, a number, or a temporary (`~x`). Scoped registers of one name share a slot."""
        name = self.symbols.get(name, name)
        if isinstance(name, str) and re.match(r"-?\d", name):
            name = int(name[2:], 16) if name[:2] in ("0f", "0d") else int(name.rstrip("U"), 0)
        elif (
            isinstance(name, str)
            and name[0] not in "~_"
            and not {name, name.rstrip("0123456789")} & self.declared
        ):
            raise NotImplementedError(f"unknown operand {name}")
        slot = self.slots.setdefault(name, len(self.slots))
        if isinstance(name, int):
            self.constants[slot] = (name + (1 << 63)) % (1 << 64) - (1 << 63)
        return slot

    def _emit(self, op, type, d="_", a=0, b=0, c=0, mode=0, extra=0):
        letters, bits = ("u", 1) if type == "pred" else re.fullmatch(r"([a-z]+)(\d+)", type).groups()
        kind = {"b": UNSIGNED, "u": UNSIGNED, "s": SIGNED, "f": FLOAT, "bf": BFLOAT}[letters]
        self.steps.append(Step(op, *map(self._slot, (self.guard, d, a, b, c)), int(bits), kind, mode, extra))
        return d

    def _statement(self, text):
        if text.startswith(".reg"):
            self.declared |= set(re.findall(r"[%a-zA-Z_]\w*", text.split(None, 2)[2]))
        if text.startswith((".reg", ".param", ".pragma", ".local")):  # any use of local memory is unknown
            return
        negated, guard, opcode, rest = re.fullmatch(r"(?:@(!?)(\S+)\s+)?(\S+)\s*(.*)", text).groups()
        self.guard = 1
        self.guard = self._emit(XOR, "pred", "~guard", guard, 1) if negated else guard or 1
        operands = [
            each.strip("{}").split(",") if each[0] == "{" else each
            for each in re.findall(r"\{.*?\}|[^,]+", re.sub(r"\s", "", rest))
        ]
        name, *words = opcode.replace("shared::cta", "shared").split(".")
        types = [
            each for each in words if re.fullmatch(r"pred|[bsu](8|16|32|64)(x2)?|b?f(16|32|64)(x2)?", each)
        ]
        self.words = [each for each in words if each not in types]
        # Each lowering takes the modifiers that it understands, so any that is left is unknown.
        if self._lower(name, types, operands) is NotImplemented or self.words:
            raise NotImplementedError(f"unknown instruction in {self.name}: {text}")

    def _take(self, *words):
        found = [each for each in self.words if each in words]
        self.words = [each for each in self.words if each not in words]
        return found[0] if found else None

    def _lower(self, name, types, x):
        emit, take, type = self._emit, self._take, types[-1] if types else "b32"
        if name in ("ld", "st", "atom", "red"):
            return self._memory(name, type, x)
        if name in ("ldmatrix", "stmatrix"):
            return self._matrix(name == "ldmatrix", x)
        if name in ("bar", "barrier", "shfl", "redux", "vote", "match"):
            return self._collective(name, type, x)
        if name == "bra":
            take("uni")
            return emit(BRA, type, mode=x[0])
        if name in ("ret", "exit", "trap") or (name == "call" and take("uni") and x[0] == "__assertfail"):
            return emit(EXIT if name in ("ret", "exit") else TRAP, type)
        if name == "cvta" and take("global", "to") == "global":
            return emit(MOV, type, *x)
        if name == "mov":
            return self._move(int(type.lstrip("bsuf")) if type != "pred" else 1, *x)
        if name == "cvt":
            return self._convert(*types, *x)
        if type.endswith("x2"):  # each half by itself
            words, results = self.words, x[0].split("|") if name == "setp" else ["~low", "~high"]
            for half, result in enumerate(results):
                self.words = words
                sources = [emit(SHR, "u32", f"~half{n}", each, 16 * half) for n, each in enumerate(x[1:])]
                if self._lower(name, [type[:-2]], [result, *sources]) is NotImplemented:
                    return NotImplemented
            return name == "setp" or self._move(32, x[0], results)
        if name == "setp" and len(x) == 3 and (order := take(*_ORDERS)):
            return emit(FSETP if "f" in type else SETP, type, *x, mode=_ORDERS[order])
        if "f" in type and name != "selp":
            return self._floating(name, type, x)
        return self._integer(name, type, x)

    def _move(self, bits, to, source):
        emit = self._emit
        if isinstance(to, list):
            emit(MOV, "b64", "~whole", source)
            for n, part in enumerate(to):
                emit(SHR, "u64", part, "~whole", n * bits // len(to))
            return
        if isinstance(source, list):
            each = bits // len(source)
            for n, part in enumerate(source):
                emit(BFI, "b64", "~whole", part, "~whole", n * each | each << 8)
            source = "~whole"
        emit(MOV, "b64", to, source)

    def _integer(self, name, type, x):
        emit, take = self._emit, self._take
        if name in ("mul", "mad"):  # a product is taken in 64 bits, so `lo` and `wide` are the same
            emit(MULHI if take("lo", "wide", "hi") == "hi" else MUL, type, "~product", *x[1:3])
            return emit(ADD, "b64", x[0], "~product", x[3] if name == "mad" else 0)
        if name in ("addc", "subc") or (name in ("add", "sub") and "cc" in self.words):
            if type[1:] != "32":
                return NotImplemented
            op = _INTEGER[name[:3]]
            emit(op, "u32", "~sum", *x[1:])
            emit(op, "u64", "~sum", "~sum", "~carry" if name[-1] == "c" else 0)
            if take("cc"):
                emit(BFE, "u64", "~carry", "~sum", 32, 1)
            return emit(MOV, "b32", x[0], "~sum")
        if name == "neg":
            return emit(SUB, type, x[0], 0, x[1])
        if name == "not":
            return emit(XOR, type, *x, -1)
        if name == "bfi":
            emit(BFI, "b32", "~field", x[4], x[3], 8 | 8 << 8)
            return emit(BFI, type, *x[:3], "~field")
        if name == "shf":
            side, wraps = take("l", "r"), take("wrap", "clamp") == "wrap"
            emit(AND if wraps else MIN, "u32", "~by", x[3], 31 if wraps else 32)
            self._move(64, "~pair", x[1:3])
            emit(SHL if side == "l" else SHR, "u64", "~pair", "~pair", "~by")
            return emit(SHR, "u64", x[0], "~pair", 32 if side == "l" else 0)
        return emit(_INTEGER[name], type, *x) if name in _INTEGER else NotImplemented

    def _floating(self, name, type, x):
        """Approximate instructions are taken exactly, and rounded to nearest."""
        emit, take, bits = self._emit, self._take, int(type[-2:])
        take("rn", "approx", "full")
        if name in ("abs", "neg"):
            sign = 1 << bits - 1
            if take("ftz"):  # adding -0 changes nothing else
                x = x[0], emit(FADD, type, "~flushed", x[1], sign, extra=True)
            return emit(AND, "b64", *x, sign - 1) if name == "abs" else emit(XOR, "b64", *x, sign)
        if name == "rcp":
            name, x = "div", [x[0], emit(I2F, "u32", "~one", 1, mode=bits, extra=FLOAT), x[1]]
        if name not in _FLOATING:
            return NotImplemented
        return emit(_FLOATING[name], type, *x, mode=bool(take("NaN")), extra=bool(take("ftz")))

    def _convert(self, to, source, d, a, b=None):
        emit, take = self._emit, self._take
        if to.endswith("x2"):
            self._convert(to[:-2], source, "~high", a)
            self._convert(to[:-2], source, "~low", b)
            return self._move(32, d, ["~low", "~high"])
        if "f" not in to + source:
            return emit(MOV, to, d, emit(MOV, source, "~value", a))
        if rounding := take(*_ROUNDINGS):
            a = emit(ROUND, source, "~value", a, mode=_ROUNDINGS[rounding])
        take("rn")
        if (to, source[1:]) == ("bf16", "64") and source != "f64":
            return NotImplemented  # it would be rounded twice
        op = I2F if "f" not in source else F2F if "f" in to else F2I
        kind = {"u": UNSIGNED, "s": SIGNED, "f": FLOAT, "b": BFLOAT}[to[0]]
        return emit(op, source, d, a, mode=int(to.lstrip("bsuf")), extra=kind)

    def _memory(self, name, type, x):
        """A step's `mode` is its space, and `extra` the alignment that it needs or its atomic operation."""
        emit, take = self._emit, self._take
        self.words = [each for each in self.words if not _MEMORY_HINTS.fullmatch(each)]
        space, gives = take("param", "global", "shared"), name in ("ld", "atom")
        base, _, offset = x[gives].strip("[]").partition("+")
        values = x[not gives] if name in ("ld", "st") else x[-1]
        values, size = values if isinstance(values, list) else [values], int(type.lstrip("bsuf")) // 8
        if space == "param":  # only `__assertfail` is ever called, and its arguments are not needed
            return name == "st" or (NotImplemented if offset else emit(MOV, type, x[0], base))
        if space is None or (take("v2", "v4") or "v1") != f"v{len(values)}":
            return NotImplemented
        space = GLOBAL if space == "global" else FENCED if self.fenced else SHARED
        emit(ADD, "b64", "~at", base, offset or 0)
        if name in ("atom", "red"):
            if take("cas") and x[-2] == "0":  # `MOV` sets only a word that is 0
                return emit(ATOM, type, x[0], "~at", x[-1], 0, space, MOV)
            operation = take("add", "min", "max", "and", "or", "xor")
            if operation is None or "f" in type:
                return NotImplemented
            return emit(ATOM, type, x[0] if gives else "_", "~at", x[-1], 0, space, _INTEGER[operation])
        for n, value in enumerate(values):
            alignment = size if n else size * len(values)
            if gives:
                emit(LOAD, type, value, "~at", 0, n * size, space, alignment)
            else:
                emit(STORE, type, "_", "~at", value, n * size, space, alignment)

    def _matrix(self, loads, x):
        """Lane `8m + r` names row `r` of matrix `m`. Lane `4r + c` holds its elements `2c` and `2c + 1`."""
        emit, take = self._emit, self._take
        registers, (base, _, offset) = x[not loads], x[loads].strip("[]").partition("+")
        if not (take("m8n8") and take("shared") and take(f"x{len(registers)}")):
            return NotImplemented
        take("sync", "aligned")
        turned = take("trans")
        emit(ADD, "b32", "~row", base, offset or 0)
        emit(SHR, "u32", "~r", "%laneid", 2)
        emit(SHL, "u32", "~c", emit(AND, "u32", "~c", "%laneid", 3), 1)
        for matrix, register in enumerate(registers):
            for half in range(2):
                element = emit(ADD, "u32", "~element", "~c", half)
                row, column = (element, "~r") if turned else ("~r", element)
                lane = emit(ADD, "u32", "~from", row, 8 * matrix)
                emit(SHFL, "b32", "~at", "~row", lane, 31, INDEXED, self._slot(-1))
                emit(SHL, "u32", "~by", column, 1)
                if loads:
                    emit(LOAD, "b16", f"~part{half}", "~at", 0, "~by", SHARED, -16)
                else:
                    value = emit(SHR, "u32", "~part", register, 16 * half)
                    emit(STORE, "b16", "_", "~at", value, "~by", SHARED, -16)
            if loads:
                self._move(32, register, ["~part0", "~part1"])

    def _collective(self, name, type, x):
        """A step's `extra` is the slot of its mask of lanes."""
        emit, take = self._emit, self._take
        take("sync", "aligned", "cta")
        if name in ("bar", "barrier") and not take("warp"):
            return emit(BAR, type) if x == ["0"] else NotImplemented
        mask = self._slot(x[-1])
        if name == "bar":
            return emit(WARPBAR, type, extra=mask)
        if name == "shfl":
            return emit(SHFL, type, *x[:4], _SHUFFLES[take(*_SHUFFLES)], mask)
        if name == "redux" and "f" not in type:
            return emit(
                REDUX, type, *x[:2], mode=_INTEGER[take("add", "min", "max", "and", "or", "xor")], extra=mask
            )
        if name == "match" and take("any"):
            return emit(MATCH, type, *x[:2], extra=mask)
        if name != "vote":
            return NotImplemented
        how = take("ballot", "any", "all")
        emit(BALLOT, "pred", "~votes", x[1], extra=mask)
        if how == "ballot":
            return emit(MOV, type, x[0], "~votes")
        return emit(
            SETP,
            "u32",
            x[0],
            "~votes",
            *((0, 0, _ORDERS["ne"]) if how == "any" else (x[-1], 0, _ORDERS["eq"])),
        )

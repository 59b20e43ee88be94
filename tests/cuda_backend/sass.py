"""Follows one warp through a kernel's sm_90 machine code, and lists the instructions that it issues.

It computes only the values that can decide a branch: integers, predicates, votes and shuffles. The result of any other
instruction is unknown, and a branch on an unknown value is an error, so the path is never a guess. Every load from
global memory returns 1, which is valid as a mask's flag, as a finite bias and as a seed.
"""

import math
import operator
import re
import struct
from contextlib import suppress
from typing import NamedTuple

LANES = 32
WORD = 2**32
ARGUMENT_OFFSET = 0x210  # where sm_90 puts a kernel's argument in constant bank 0

_LINE = re.compile(r"^\s*/\*([0-9a-f]+)\*/\s+(?:@(\S+) )?([\w.]+) *([^;]*);", re.MULTILINE)
_PREDICATE = re.compile(r"!?U?P[0-6T]$")
_COMPARISONS = {name: getattr(operator, name.lower()) for name in ("EQ", "NE", "LT", "LE", "GT", "GE")}
_CONNECTIVES = {"AND": operator.and_, "OR": operator.or_, "XOR": operator.xor}
_CONSTANTS = {"RZ": 0, "URZ": 0, "SRZ": 0, "PT": 1, "UPT": 1}


class Instruction(NamedTuple):
    address: int
    guard: str
    name: str
    modifiers: list[str]
    results: list[str]
    sources: list[str]


def parse(listing):
    """Parse the instructions of one kernel from the output of `cuobjdump -sass`."""
    code = []
    for address, guard, opcode, text in _LINE.findall(listing):
        name, *modifiers = opcode.split(".")
        name = "S2R" if name == "S2UR" else name.removeprefix("U")  # uniform instructions compute the same values
        operands = [operand.strip().replace(".reuse", "") for operand in text.split(",") if operand]
        count = _result_count(name, operands)
        code.append(Instruction(int(address, 16), guard or "PT", name, modifiers, operands[:count], operands[count:]))
    return code


def _result_count(name, operands):
    if name in ("BRA", "CALL", "RET", "WARPSYNC") or not operands or not re.match("U?[RP]", operands[0]):
        return 0
    if name in ("VOTE", "VOTEU"):
        return len(operands) - 1
    if name in ("ISETP", "FSETP", "PLOP3", "SHFL") or (name == "LOP3" and _PREDICATE.match(operands[0])):
        return 2
    carries = 0  # an addition's carry-out predicates follow its result register
    while name in ("IADD3", "IMAD", "LEA") and _PREDICATE.match(operands[1 + carries]):
        carries += 1
    return 1 + carries


def _signed(word):
    return word - WORD * (word >> 31 & 1)


def _float(word):
    return struct.unpack("f", struct.pack("I", word))[0]


def _word(number):
    return struct.unpack("I", struct.pack("f", number))[0]


def _next_register(name, distance):
    return name if name in _CONSTANTS else re.sub(r"\d+$", lambda number: str(int(number[0]) + distance), name)


def _look_up(table, a, b, c):
    """Apply a function of three bits, given by its truth table, to each bit position, as LOP3 does."""
    rows = [row for row in range(8) if table >> row & 1]
    return sum((a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c) for row in rows) % WORD


class Lane:
    """One thread. Reading an unknown value raises KeyError."""

    def __init__(self, block, thread, argument):
        self.position = 0
        self.values = {**_CONSTANTS, "SR_CTAID.X": block, "SR_TID.X": thread, "SR_LANEID": thread % LANES}
        self.argument = argument

    def read(self, operand):
        if operand.startswith("!"):
            return 1 - self.read(operand[1:])
        if operand.startswith("~"):
            return WORD - 1 - self.read(operand[1:])
        if "0x" in operand[:3]:
            return int(operand, 16) % WORD
        if operand.startswith("-"):
            return WORD - self.read(operand[1:])  # not reduced, so that subtracting 0 carries
        return self.read_constant(operand, 4) if operand.startswith("c[") else self.values[operand]

    def read_pair(self, operand):
        if operand.startswith("c["):
            return self.read_constant(operand, 8)
        return self.read(operand) + WORD * self.values[_next_register(operand, 1)]

    def read_constant(self, operand, size):
        start = sum(map(self.read, operand[len("c[0x0][") : -1].split("+"))) - ARGUMENT_OFFSET
        if not operand.startswith("c[0x0]") or not 0 <= start < len(self.argument):
            raise KeyError(operand)
        return int.from_bytes(self.argument[start : start + size], "little")

    def read_float(self, operand):
        return float(operand) if re.match(r"[-+]?(INF|\d)", operand) else _float(self.values[operand])

    def write(self, instruction, results):
        """Store an instruction's results. A destination for which `results` has no value becomes unknown."""
        name, modifiers = instruction.name, instruction.modifiers
        words = 2 if name == "CS2R" or {"64", "WIDE"} & set(modifiers) else 1
        words = 4 if name in ("HMMA", "LDSM") or "128" in modifiers else words
        for index, target in enumerate(instruction.results):
            if target == "PR":
                return self.write_predicates(instruction)
            parts = [target] if _PREDICATE.match(target) else [_next_register(target, k) for k in range(words)]
            for k, part in enumerate(part for part in parts if part not in _CONSTANTS):
                self.values.pop(part, None)
                if index < len(results):
                    self.values[part] = (results[index] >> 32 * k) % WORD

    def write_predicates(self, instruction):
        register, _, byte = instruction.sources[0].partition(".B")
        for bit in range(7):
            if self.read(instruction.sources[1]) >> bit & 1:
                self.values.pop(f"P{bit}", None)
                with suppress(KeyError):
                    self.values[f"P{bit}"] = self.read(register) >> 8 * int(byte or 0) + bit & 1

    def compute(self, instruction, active):
        """Return the instruction's results in this lane. `active` holds the lanes that run it, by number."""
        _, _, name, modifiers, results, sources = instruction
        read = self.read
        integer = (lambda x: read(x) % WORD) if "U32" in modifiers else (lambda x: _signed(read(x) % WORD))
        carry = sum(read(x) for x in sources if _PREDICATE.match(x)) if "X" in modifiers else 0
        match name:
            case "MOV" | "S2R" | "R2UR" | "CS2R":
                return [read(sources[0])]
            case "HFMA2" if sources[:2] == ["-RZ", "RZ"]:  # the compiler's way to move a constant on an idle unit
                return [int.from_bytes(struct.pack(">ee", *map(float, sources[2:])), "big")]
            case "LDC":
                return [self.read_constant(sources[0], {"64": 8, "U16": 2, "U8": 1}[modifiers[0]] if modifiers else 4)]
            case "LDG":
                return [1]
            case "IADD3" | "VIADD":
                total = sum(map(read, sources[:3])) + carry
                return [total, total >= WORD, total >= 2 * WORD]
            case "IMAD" if {"WIDE", "HI"} & set(modifiers):
                total = integer(sources[0]) * integer(sources[1]) + self.read_pair(sources[2]) + carry
                return [total >> 32 if "HI" in modifiers else total, total >= WORD**2]
            case "IMAD":
                return [read(sources[0]) * read(sources[1]) + read(sources[2]) + carry]
            case "LEA" if "HI" in modifiers:
                low, addend = read(sources[0]), read(sources[1])
                high, shift = (
                    (_signed(low) >> 31, sources[2]) if "SX32" in modifiers else (read(sources[2]), sources[3])
                )
                return [((low + WORD * high) << read(shift) >> 32) + addend + carry]
            case "LEA":
                total = (read(sources[0]) << read(sources[2])) % WORD + read(sources[1])
                return [total, total >= WORD]
            case "SHF":
                low, shift, high = map(read, sources)
                shift = shift % 32 if "W" in modifiers else min(shift, 64 if {"U64", "S64"} & set(modifiers) else 32)
                pair = low + WORD * (_signed(high) if {"S32", "S64"} & set(modifiers) else high)
                return [(pair << shift if "L" in modifiers else pair >> shift) >> 32 * ("HI" in modifiers)]
            case "LOP3":
                bits = _look_up(read(sources[3]), *map(read, sources[:3]))
                return [bits != 0 or read(sources[4]), bits] if len(results) == 2 else [bits]
            case "PLOP3":
                return [_look_up(read(table), *map(read, sources[:3])) & 1 for table in sources[3:]]
            case "PRMT" if sources[1:] == ["0x7610", results[0]]:  # a move of 16 bits, whose other half is never read
                return [read(sources[0]) & 0xFFFF]
            case "PRMT" if not modifiers:
                pair, choices = read(sources[0]) + WORD * read(sources[2]), read(sources[1])
                picked = [(pair >> 8 * (choices >> 4 * k & 7) & 255, choices >> 4 * k & 8) for k in range(4)]
                return [sum((255 * (byte >> 7) if sign else byte) << 8 * k for k, (byte, sign) in enumerate(picked))]
            case "P2R":
                mask = read(sources[2])
                return [read(sources[1]) & ~mask | sum(read(f"P{k}") << k for k in range(7) if mask >> k & 1)]
            case "SEL":
                return [read(sources[1 - read(sources[2])])]
            case "FSEL":
                return [_word(self.read_float(sources[1 - read(sources[2])]))]
            case "IABS":
                return [abs(integer(sources[0]))]
            case "VIMNMX" | "VIMNMX3" | "VIADDMNMX":
                *numbers, wants_least = map(integer, sources)
                if name == "VIADDMNMX":
                    total = (numbers[0] + numbers[1]) % WORD
                    numbers[:2] = [total if "U32" in modifiers else _signed(total)]
                chosen = min(numbers) if wants_least else max(numbers)
                return [max(chosen, 0) if "RELU" in modifiers else chosen]
            case "ISETP" | "FSETP":
                a, b = map(integer if name == "ISETP" else self.read_float, sources[:2])
                # With EX these are the high words, and the low ones have been compared already.
                holds = read(sources[3]) if "EX" in modifiers and a == b else _COMPARISONS[modifiers[0][:2]](a, b)
                connective = next(_CONNECTIVES[word] for word in modifiers if word in _CONNECTIVES)
                return [connective(int(outcome), read(sources[2])) for outcome in (holds, not holds)]
            case "VOTE" | "VOTEU":
                votes = {number: lane.read(sources[0]) for number, lane in active.items()}
                outcome = {"ANY": any, "ALL": all}[modifiers[0]](votes.values())
                return [sum(vote << number for number, vote in votes.items()), outcome][-len(results) :]
            case "REDUX":
                values = (_signed(lane.read(sources[0])) for lane in active.values())
                return [{"MIN": min, "MAX": max}[modifiers[0]](values)]
            case "SHFL":
                mine = {"IDX": 0, "BFLY": self.values["SR_LANEID"]}[modifiers[0]]
                return [1, active[(mine ^ read(sources[1])) % LANES].read(sources[0])]
            # Integer division starts from a reciprocal, and corrects its error itself.
            case "I2F":
                return [_word(integer(sources[0]))]
            case "MUFU" if modifiers == ["RCP"]:
                return [_word(1 / (self.read_float(sources[0]) or math.inf))]
            case "F2I":
                return [int(self.read_float(sources[0]))]
        raise KeyError(name)

    def jumps(self, instruction):
        conditions = [instruction.guard, *filter(_PREDICATE.match, instruction.sources)]
        try:
            # BRA.DIV leads to a slower copy of a shuffle, for a warp that has diverged.
            return "DIV" not in instruction.modifiers and all(map(self.read, conditions))
        except KeyError:
            raise ValueError(f"the branch at {instruction.address:#x} depends on an unknown value") from None


def issued(code, argument, block, warp):
    """Yields each instruction that a warp issues. Where lanes diverge, those furthest behind go first."""
    lanes = {number: Lane(block, warp * LANES + number, argument) for number in range(LANES)}
    position_of = {instruction.address: position for position, instruction in enumerate(code)}
    while lanes:
        position = min(lane.position for lane in lanes.values())
        instruction = code[position]
        yield instruction
        active = {number: lane for number, lane in lanes.items() if lane.position == position}
        outcomes = []
        for number, lane in active.items():
            lane.position += 1
            if instruction.name in ("BRA", "EXIT", "BRX", "CALL") and lane.jumps(instruction):
                if instruction.name == "EXIT":
                    del lanes[number]
                else:
                    lane.position = position_of[int(instruction.sources[-1], 16)]
            elif instruction.results:
                try:
                    if lane.read(instruction.guard):
                        outcomes.append((lane, lane.compute(instruction, active)))
                except KeyError:
                    outcomes.append((lane, []))
        for lane, results in outcomes:  # written last, as a shuffle may overwrite its own source
            lane.write(instruction, results)

"""Looks in compiled kernels for two known faults of the Triton compiler.

A `wgmma` runs while later instructions do. Until a wait has retired its group, nothing else may write a register
that it reads or adds to. Triton 3.6 has broken that rule (triton-lang/triton#9433). On sm_100 and later, two
products that add to one accumulator in a loop have given wrong results (triton-lang/triton#10821).
"""

import re
import subprocess
import tempfile
from collections import Counter
from typing import NamedTuple

import triton

# Instructions whose first operand is not a register that they write.
WRITES_NOTHING = re.compile(r"ST|RED|BAR|BRA|LDGSTS|WARP|NANOSLEEP|R2P|\w*SETP")
LINE = re.compile(r"^(?P<label>\.L_\w+):|/\*\w+\*/\s+(?P<guard>@\S+ )?\s*(?P<opcode>[\w.]+)(?P<operands>[^;]*);", re.M)
DEEPEST_QUEUE = 8  # groups that are tracked; a loop that never waits would otherwise add them without end


class Instruction(NamedTuple):
    opcode: str
    operands: list
    is_guarded: bool


def disassemble(cubin):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        return subprocess.run(
            [triton.knobs.nvidia.nvdisasm.path, "-c", file.name], capture_output=True, text=True
        ).stdout


def registers(operand, count):
    first = re.match(r"R(\d+)", operand)
    return frozenset(range(int(first[1]), int(first[1]) + count)) if first else frozenset()


def result_of(instruction):
    """The general registers that an instruction writes."""
    name, *modifiers = instruction.opcode.split(".")
    if WRITES_NOTHING.match(name):
        return frozenset()
    results = [x for x in instruction.operands[:2] if not re.fullmatch(r"U?P\w", x)] or [""]
    if name == "HGMMA":  # 64 rows by N columns of float32, over 128 threads
        count = int(modifiers[0].split("x")[1]) // 2
    elif name == "LDSM":
        count = int(modifiers[-1]) if modifiers[-1] in ("2", "4") else 1
    elif name == "HMMA" or "128" in modifiers:
        count = 4
    else:
        count = 2 if {"64", "WIDE"} & set(modifiers) or instruction.opcode == "CS2R" else 1
    return registers(results[0], count)


def overwritten_operands(assembly):
    """The instructions that write a register of an unfinished `wgmma`, on any path through the code."""
    code, labels = [], {}
    for line in LINE.finditer(assembly):
        if line["label"]:
            labels[line["label"]] = len(code)
        else:
            code.append(
                Instruction(line["opcode"], [x.strip() for x in line["operands"].split(",")], bool(line["guard"]))
            )
    assert code, "nothing was disassembled"

    # A state is a place in the code, the registers of each committed group, oldest first, and those of the open one.
    faults, pending, visited = set(), [(0, (), frozenset())], set()
    while pending:
        state = place, committed, open_group = pending.pop()
        if place == len(code) or state in visited:
            continue
        visited.add(state)
        instruction = opcode, operands, is_guarded = code[place]
        if opcode.startswith("HGMMA"):
            open_group |= result_of(instruction) | registers(operands[1], 4)
            if operands[-1].startswith("gsb"):
                committed, open_group = (*committed, open_group)[-DEEPEST_QUEUE:], frozenset()
        elif opcode.startswith("WARPGROUP.DEPBAR"):
            may_remain = int(operands[1], 16)
            committed = committed[-may_remain:] if may_remain else ()
        elif (committed or open_group) and result_of(instruction) & open_group.union(*committed):
            faults.add(f"{opcode} {', '.join(operands)}")
        is_branch = opcode.startswith("BRA")
        if is_branch:
            pending.append((labels[re.search(r"\.L_\w+", operands[-1])[0]], committed, open_group))
        if is_guarded or not (opcode == "EXIT" or (is_branch and len(operands) == 1)):
            pending.append((place + 1, committed, open_group))
    return sorted(faults)


def shared_accumulators(ttgir):
    """The tensor-memory accumulators that more than one product adds to."""
    accumulators = Counter(re.findall(r"tc_gen5_mma %[\w#]+, %[\w#]+, (%[\w#]+)", ttgir))
    assert accumulators.total() == ttgir.count("tc_gen5_mma "), "the IR has changed its form"
    return [name for name, count in accumulators.items() if count > 1]

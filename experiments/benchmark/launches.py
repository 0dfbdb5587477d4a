"""Counting kernel launches and waits for the host in a program that XLA has compiled for a GPU."""

import collections
import re
from typing import NamedTuple

# These run no kernel.
FREE = {"parameter", "constant", "tuple", "get-tuple-element", "bitcast", "after-all", "opt-barrier"}
INSTRUCTION = re.compile(r"\s+(?:ROOT )?%\S+ = .*? ([a-z][a-z-]*)\(")


class Instruction(NamedTuple):
    operation: str
    text: str

    def called(self, *roles):
        lists = re.findall(rf"\b(?:{'|'.join(roles)})=(\{{[^}}]*\}}|\S+)", self.text)
        return re.findall(r"%([\w.-]+)", " ".join(lists))

    @property
    def trips(self):
        """Of a loop whose length XLA knows. For any other, the host reads the condition at each trip."""
        found = re.search(r'"known_trip_count":\{"n":"(\d+)"', self.text)
        return found and int(found[1])


def computations(text):
    """The instructions of each, by name. The entry's is "ENTRY"."""
    found = {}
    for line in text.splitlines():
        if header := re.match(r"(ENTRY)? ?%([\w.-]+) \(.*\{$", line):
            instructions = found[header[1] or header[2]] = []
        elif instruction := INSTRUCTION.match(line):
            instructions.append(Instruction(instruction[1], line))
    return found


def in_one_trip(text):
    """The launches and waits in a trip of the program's longest loop. A branch counts as its longest side."""
    program = computations(text)

    def count(*names):
        total = collections.Counter()
        for instruction in (instruction for name in names for instruction in program[name]):
            total.update(of(instruction))
        return total

    def of(instruction):
        if instruction.operation == "while" and instruction.trips:
            return {name: instruction.trips * each for name, each in count(*instruction.called("body")).items()}
        if instruction.operation == "while":
            return count(*instruction.called("body", "condition")) + collections.Counter(waits=1)
        if instruction.operation == "conditional":
            sides = map(count, instruction.called("branch_computations", "true_computation", "false_computation"))
            return max(sides, key=collections.Counter.total) + collections.Counter(waits=1)
        if instruction.operation == "call":
            return count(*instruction.called("to_apply"))
        return {"launches": int(instruction.operation not in FREE)}

    loops = (
        collections.Counter(of(instruction)) for instruction in program["ENTRY"] if instruction.operation == "while"
    )
    return max(loops, key=collections.Counter.total)

"""Reads compiled HLO text: its computations, their instructions in order, and who calls whom."""

import dataclasses
import math
import re

_COMPUTATION = re.compile(r"^(ENTRY )?%(\S+) \(.*\{$")
_INSTRUCTION = re.compile(r"^\s+(?:ROOT )?%(\S+) = (.*?) ([a-z][\w-]*)\((.*)$")
_ARRAY = re.compile(r"\b([a-z]\w*)\[([\d,]*)\]")
_COLLECTIVE = re.compile(
    r"((?:ragged-)?all-\w+(?:-all)?|reduce-scatter|collective-[a-z]+|send|recv)(-start)?"
)


@dataclasses.dataclass(frozen=True)
class Instruction:
    name: str
    type: str
    opcode: str
    rest: str  # The operands and attributes.

    @property
    def target(self):
        """A custom call's target, or ""."""
        return "".join(re.findall(r'custom_call_target="(.*?)"', self.rest))

    @property
    def references(self):
        """The names of its operands and of the computations that it calls."""
        return re.findall(r"%([\w.-]+)", self.rest)

    @property
    def arrays(self):
        """The dtype and shape of each array in its result."""
        found = _ARRAY.findall(self.type)
        return [(dtype, [int(n) for n in dims.split(",") if n]) for dtype, dims in found]

    @property
    def largest(self):
        """The elements of the largest array in its result."""
        return max((math.prod(shape) for _, shape in self.arrays), default=0)

    @property
    def collective(self):
        """Which collective it is or starts, such as "all-gather", or None."""
        match = _COLLECTIVE.fullmatch(self.opcode)
        return match and match[1]

    @property
    def is_annotated(self):
        return '_xla_stream_annotation="collective"' in self.rest


class Module:
    def __init__(self, text):
        self.computations = {}
        for line in text.splitlines():
            if match := _COMPUTATION.match(line):
                instructions = self.computations[match[2]] = []
                if match[1]:
                    self.entry = instructions
            elif match := _INSTRUCTION.match(line):
                instructions.append(Instruction(*match.groups()))

    def walk(self, instructions=None, callers=()):
        """Every instruction that the entry reaches, once for each chain of `callers` to it."""
        for instruction in self.entry if instructions is None else instructions:
            yield instruction, callers
            for name in instruction.references:
                if name in self.computations:
                    yield from self.walk(self.computations[name], (*callers, instruction))

    def collectives(self):
        return [instruction for instruction, _ in self.walk() if instruction.collective]

"""Reads the compiled Hopper kernels for the flaws that cost speed and change no result."""

import os
import re
import subprocess
from pathlib import Path
from typing import NamedTuple

import pytest


class Instruction(NamedTuple):
    address: int
    opcode: str  # Without its modifiers.
    operands: str

    @property
    def is_wgmma(self):
        return self.opcode.endswith("GMMA")


def disassemble(objects):
    """The instructions of each kernel in those object files, by its mangled name."""
    folder = Path(os.environ["DISASSEMBLERS"].split()[0]).parent.absolute()
    line = re.compile(r"/\*([0-9a-f]{4,})\*/ +(?:@\S+ )?(\w+)\S* ?(.*?) ?;")
    kernels = {}
    for path in objects.split():
        # cuobjdump looks for nvdisasm on the PATH.
        command = [folder / "cuobjdump", "--dump-sass", path]
        listing = subprocess.check_output(command, env={"PATH": folder}, text=True)
        _, *parts = re.split(r"Function : (\S+)", listing)
        for name, code in zip(parts[::2], parts[1::2], strict=True):
            kernels[name] = [Instruction(int(at, 16), *rest) for at, *rest in line.findall(code)]
    return kernels


def mainloops(code):
    """The innermost loop round each wgmma."""
    jumps = [(int(i.operands.split()[-1], 16), i.address) for i in code if i.opcode == "BRA"]
    loops = [range(target, source + 1) for target, source in jumps if target < source]
    wgmma = [i.address for i in code if i.is_wgmma]
    innermost = {min((loop for loop in loops if at in loop), key=len) for at in wgmma}
    return [[i for i in code if i.address in loop] for loop in innermost]


def spills(code):
    """Whether it uses local memory, as spilled registers and arrays indexed at run time do."""
    return any(i.opcode in ("STL", "LDL") for i in code)


def serialises_wgmma(code):
    """Whether most wgmma of a mainloop end a batch, as `gsb0` shows that one does."""
    for loop in mainloops(code):
        ends_batch = ["gsb0" in i.operands for i in loop if i.is_wgmma]
        if 2 * sum(ends_batch) > len(ends_batch):
            return True
    return False


def loses_uniform_registers(code):
    """Whether a mainloop copies its descriptors from ordinary registers. ptxas does not warn."""
    return any(i.opcode == "R2UR" for loop in mainloops(code) for i in loop)


FLAWS = spills, serialises_wgmma, loses_uniform_registers


@pytest.fixture(scope="module")
def hopper_kernels():
    return disassemble(os.environ["HOPPER_OBJECTS"])


def test_every_product_has_a_mainloop_to_read(hopper_kernels):
    products = {name for name in hopper_kernels if re.search("(Product|Streaming)Kernel", name)}
    # The 4-bit kernels for tiles of 16 rows have mma in place of wgmma.
    products -= {name for name in products if re.search("FourBitWeights.*Li16E", name)}
    assert products
    assert {name for name, code in hopper_kernels.items() if mainloops(code)} == products


@pytest.mark.parametrize("flaw", FLAWS)
def test_no_hopper_kernel(flaw, hopper_kernels):
    assert [name for name, code in hopper_kernels.items() if flaw(code)] == []


def test_each_flaw_is_found_in_the_kernel_that_has_it():
    kernels = disassemble(os.environ["FLAWED_OBJECTS"])
    assert {name: [flaw for flaw in FLAWS if flaw(code)] for name, code in kernels.items()} == {
        "Sound": [],
        "Spills": [spills],
        "Serialised": [serialises_wgmma],
        "NotUniform": [loses_uniform_registers],
    }

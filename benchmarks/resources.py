"""What a kernel takes of its chip, and which limits it passes, from what the compilers say of it."""

import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from jax.extend.core import jaxprs_in_params

from benchmarks.chips import Gpu

_KIB = 1024
_VECTOR_MEMORY = 14 * _KIB**2  # of the 16 MiB that every TPU allows a kernel: the compiler needs some for temporaries


class Usage(NamedTuple):
    kernel: str
    figures: str
    faults: list[str]


def on_gpu(dumps: Path, chip: Gpu) -> Iterator[Usage]:
    """For each kernel that Mosaic has dumped in this folder."""
    for path in sorted(dumps.glob("*.ptxas")):
        report, name = path.read_text(), path.stem.rpartition("_")[0]
        registers, spilt = (int(re.search(rf"(\d+) {what}", report)[1]) for what in ("registers", "bytes stack frame"))
        passes = path.with_suffix(".mlir-passes.log").read_text()
        shared = int(re.search(r"dynamic_shared_memory_size %c(\d+)_i32", passes)[1])
        in_loop = spills_in_inner_loops(path.with_suffix(".sass_ctrl").read_text()) if spilt else 0
        attention = chip.backend if name == "paged_attention" else None
        # Each block also has the KiB that the chip keeps, and what is static, which alignment may pad to another.
        most = chip.shared_memory // 2 - 2 * _KIB if attention == "ampere" else chip.shared_memory - _KIB
        faults = {
            "it spills in an inner loop": in_loop,
            # Only Ampere's attention, which takes every register, may keep a few addresses in memory between jobs.
            "it spills": attention != "ampere" and spilt,
            f"it is not compiled for {chip.target}": f"'{chip.target}'" not in report,
            f"it has more than {most:,} bytes of shared memory": shared > most,
            # With fewer, the scorers would wait for ever for the registers that they ask for.
            "it does not start with 128 registers": attention == "hopper" and registers != 128,
            # ptxas only remarks on it when it serialises the products or ignores the exchange of registers.
            f"ptxas says: {report}": re.search(
                "warning(?! : Registers are spilled)|Performance Loss|setmaxnreg", report
            ),
        }
        figures = f"{registers} registers, {spilt} bytes spilt ({in_loop} accesses in inner loops), {shared:,} shared"
        yield Usage(name, figures, [fault for fault, found in faults.items() if found])


def spills_in_inner_loops(sass: str) -> int:
    """Loads and stores of local memory in the innermost loops that use the tensor cores."""
    lines, labels, loops = sass.splitlines(), {}, []
    for number, line in enumerate(lines):
        if label := re.match(r"(\.L\w+):", line):
            labels[label[1]] = number
        elif (jump := re.search(r"\b(?:BRA|CALL)\b.*`\((\.L\w+)\)", line)) and jump[1] in labels:
            loop = range(labels[jump[1]], number)
            loops += [loop] * any(re.search(r"\bHG?MMA\b", lines[at]) for at in loop)
    inner = (loop for loop in loops if not any(loop.start < it.start and it.stop < loop.stop for it in loops))
    return sum(bool(re.search(r"\b(LDL|STL)\b", lines[at])) for at in set().union(*inner))


def on_tpu(jaxpr: Any) -> Iterator[Usage]:
    """For each kernel in a traced function. Its buffers are added up here, since only libtpu knows the rest."""
    for equation in jaxpr.eqns:
        if equation.primitive.name == "pallas_call":
            refs, scratch = equation.params["jaxpr"].invars, equation.params["grid_mapping"].num_scratch_operands
            # Blocks of operands are held twice, so that the next is copied meanwhile.
            size = sum(_vector_bytes(ref.aval) * (1 + (at < len(refs) - scratch)) for at, ref in enumerate(refs))
            faults = [f"it has more than {_VECTOR_MEMORY:,} bytes of buffers"] * (size > _VECTOR_MEMORY)
            yield Usage(equation.params["name"], f"{size:,} bytes of buffers in vector memory", faults)
        else:
            for inner in jaxprs_in_params(equation.params):
                yield from on_tpu(inner)


def _vector_bytes(ref: Any) -> int:
    """Padded to whole registers, of 8 × 128 words."""
    if str(ref.memory_space) in ("smem", "any", "semaphore_mem"):
        return 0
    *leading, rows, columns = ref.shape
    return math.prod(leading) * math.ceil(rows * ref.dtype.itemsize / 32) * math.ceil(columns / 128) * 4096

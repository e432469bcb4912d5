"""Finds which way each branch goes in the code that chooses Triton's launches. Nothing is compiled."""

import dis
import linecache
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import CodeType
from typing import NamedTuple

import torch

from structdrop import _backends
from structdrop._backends.triton import backend, sizes, token_launch
from structdrop._backends.triton.causal import launch as causal_launch
from structdrop._backends.triton.causal import plan as causal_plan
from structdrop._backends.triton.general import job_steps, tuning
from structdrop._backends.triton.strips import launch, plan
from structdrop._commands import attention_comparison, comparison
from tools.offline.triton_kernels import compiling_nothing, standing_in

MODULES = (backend, job_steps, sizes, token_launch, tuning, launch, plan, causal_launch, causal_plan)
FILES = {module.__file__ for module in MODULES}

# These choose no launch. test_verification.py covers them.
_ONLY_AFTER_FAULTS = ("__init__", "simpler", "_kernel")


class Way(NamedTuple):
    """One of the two ways of a conditional jump. Those of `and`, `or` and `x if c else y` count too."""

    file: str
    line: int
    function: int  # its first line
    offset: int
    jumps: bool

    def __repr__(self):
        text = linecache.getline(self.file, self.line).strip()
        return f"{Path(self.file).name}:{self.line} at {self.offset}, jumps={self.jumps}: {text}"


def _jumps(code):
    """The line and the target of each conditional jump, by its offset."""
    lines = {at: line for start, end, line in code.co_lines() for at in range(start, end)}
    conditional = (each for each in dis.get_instructions(code) if "_IF_" in each.opname)
    return {each.offset: (lines[each.offset], each.argval) for each in conditional}


def every_way():
    """Of the functions, but for their assertions and what only the interpreter does."""

    def within(code):
        for offset, (line, _) in _jumps(code).items():
            text = linecache.getline(code.co_filename, line)
            if "assert " not in text and "runtime.interpret" not in text:
                for jumps in (False, True):
                    yield Way(code.co_filename, line, code.co_firstlineno, offset, jumps)
        for constant in code.co_consts:
            if isinstance(constant, CodeType) and constant.co_name not in _ONLY_AFTER_FAULTS:
                yield from within(constant)

    return {way for file in FILES for way in within(compile(Path(file).read_text(), file, "exec"))}


@contextmanager
def _tracing(ways):
    jumps_of = {}

    def on_call(frame, *_):
        code = frame.f_code
        if code.co_filename not in FILES:
            return None
        frame.f_trace_opcodes = True
        jumps, last = jumps_of.get(code) or jumps_of.setdefault(code, _jumps(code)), None

        def on_step(frame, event, _):
            nonlocal last
            if event == "opcode":
                if last in jumps:
                    line, target = jumps[last]
                    ways.add(Way(code.co_filename, line, code.co_firstlineno, last, frame.f_lasti == target))
                # A jump with a long argument is reported at the instruction that extends it.
                last = frame.f_lasti
                while code.co_code[last] == dis.EXTENDED_ARG:
                    last += 2
            return on_step

        return on_step

    before = sys.gettrace()
    sys._getframe().f_trace_opcodes = True  # Python 3.12 reports no opcodes unless some frame has asked
    sys.settrace(on_call)
    try:
        yield
    finally:
        sys.settrace(before)


def ways_of(case, as_if_huge=False):
    ways, outcome = set(), (comparison if isinstance(case, comparison.Case) else attention_comparison).outcome
    with compiling_nothing(), ExitStack() as stack:
        if as_if_huge:
            stack.enter_context(standing_in("triton", _backends.try_load("triton", None).stand_ins(1, 1)[-1]))
        stack.enter_context(_tracing(ways))
        outcome(case, "triton", torch.device("cpu"))
    return ways

"""The PTX instructions that a thread needs, and that Triton has no scalar form of.

Addresses count bytes: 32 bits in shared memory, 64 in global. Data moves as tuples of 1, 2 or 4 words.
An access that does not `exist` is skipped, and a load then gives zeros.
"""

import triton
import triton.language as tl

from . import plan

WARP = tl.constexpr(plan.WARP)
VECTOR = tl.constexpr(plan.VECTOR)


@triton.jit
def compute(TEXT: tl.constexpr, operands):
    """An instruction that makes one word of other words."""
    CONSTRAINTS: tl.constexpr = "=r" + ",r" * len(operands)
    return tl.inline_asm_elementwise(TEXT, CONSTRAINTS, operands, tl.uint32, True, 1)


@triton.jit
def multiply(word, factor):
    """The product's low and high word. LLVM would keep them in 64 bits, at an addition for each."""
    TEXT: tl.constexpr = "{ .reg .b64 wide; mul.wide.u32 wide, $2, $3; mov.b64 {$0, $1}, wide; }"
    operands = (word, tl.cast(factor, tl.uint32))
    return tl.inline_asm_elementwise(TEXT, "=r,=r,r,r", operands, (tl.uint32, tl.uint32), True, 1)


@triton.jit
def _effect(TEXT: tl.constexpr, CONSTRAINTS: tl.constexpr, operands):
    """An instruction with no result. Triton wants one, so its operands count from $1."""
    tl.inline_asm_elementwise(TEXT, "=r" + CONSTRAINTS, operands, tl.uint32, False, 1)


@triton.jit
def number(THREADS: tl.constexpr):
    """The thread's number in its program. The remainder tells the compiler its range."""
    return (compute("mov.u32 $0, %tid.x;", ()) % THREADS).to(tl.int32)


@triton.constexpr_function
def _access(way, space, words, first):
    """The opcode of a load or a store, and its list of registers, which count from `first`."""
    registers = ", ".join(f"${first + i}" for i in range(words))
    return f"{way}.{space}{f'.v{words}' if words > 1 else ''}.b32", f"{{{registers}}}"


@triton.constexpr_function
def _load_text(is_global, words):
    zeros = "".join(f"mov.b32 ${i}, 0; " for i in range(words))
    opcode, registers = _access("ld", "global" if is_global else "shared", words, 0)
    return f"{zeros}@${words + 1} {opcode} {registers}, [${words}];"


@triton.constexpr_function
def _store_text(is_global, words):
    opcode, registers = _access("st", "global" if is_global else "shared", words, 3)
    return f"@$2 {opcode} [$1], {registers};"


@triton.jit
def load(address, WORDS: tl.constexpr, exists=True):
    GLOBAL: tl.constexpr = address.dtype == tl.int64
    CONSTRAINTS: tl.constexpr = "=&r," * WORDS + ("l,b" if GLOBAL else "r,b")
    operands = (address, tl.cast(exists, tl.int1))
    TEXT: tl.constexpr = _load_text(GLOBAL, WORDS)
    return tl.inline_asm_elementwise(TEXT, CONSTRAINTS, operands, _word_types(WORDS), False, 1)


@triton.jit
def load_half(global_address, exists):
    """16 bits, as the low half of a word."""
    TEXT: tl.constexpr = "mov.b32 $0, 0; @$2 ld.global.u16 $0, [$1];"
    return tl.inline_asm_elementwise(TEXT, "=&r,l,b", (global_address, exists), tl.uint32, False, 1)


@triton.constexpr_function
def _word_types(words):
    return (tl.uint32,) * words


@triton.jit
def store(address, words, exists=True):
    GLOBAL: tl.constexpr = address.dtype == tl.int64
    CONSTRAINTS: tl.constexpr = (",l,b" if GLOBAL else ",r,b") + ",r" * len(words)
    _effect(_store_text(GLOBAL, len(words)), CONSTRAINTS, (address, tl.cast(exists, tl.int1)) + words)


@triton.jit
def load_floats(address, COUNT: tl.constexpr, exists=True):
    """1, 4 or 8 of them."""
    floats = ()
    for first in tl.static_range(0, COUNT, 4):
        words = load(address + 4 * first, min(COUNT, 4), exists)
        for i in tl.static_range(len(words)):
            floats += (words[i].to(tl.float32, bitcast=True),)
    return floats


@triton.jit
def store_floats(address, floats, exists=True):
    for first in tl.static_range(0, len(floats), 4):
        words = ()
        for i in tl.static_range(first, min(first + 4, len(floats))):
            words += (floats[i].to(tl.uint32, bitcast=True),)
        store(address + 4 * first, words, exists)


@triton.jit
def store_byte(shared_address, word):
    """The word's lowest."""
    _effect("st.shared.b8 [$1], $2;", ",r,r", (shared_address, word))


@triton.jit
def start_copy(shared_address, global_address, exists):
    """Copy a vector, through no register. The thread may read it after `await_copies`."""
    _effect(
        "@$3 cp.async.cg.shared.global [$1], [$2], 16;", ",r,l,b", (shared_address, global_address, exists)
    )


@triton.jit
def prefetch(global_address, exists):
    """Into the L2 cache."""
    _effect("@$2 prefetch.global.L2 [$1];", ",l,b", (global_address, exists))


@triton.jit
def await_copies():
    _effect("cp.async.commit_group; cp.async.wait_group 0;", "", ())


@triton.jit
def hold_later_loads():
    """The assembler would start them early, and spill to hold their results. The whole warp must call it."""
    _effect("bar.warp.sync -1;", "", ())


@triton.jit
def add_product(total, a, b):
    """Here and now. LLVM would put off a whole sum until its use, and hold all its terms in registers."""
    operands = (a, tl.cast(b, tl.float32), total)
    return tl.inline_asm_elementwise("fma.rn.f32 $0, $1, $2, $3;", "=f,f,f,f", operands, tl.float32, False, 1)


@triton.jit
def permute(low, high, selector):
    """Each digit of `selector` picks one of the 8 bytes, or with 8 added, fills a byte with its sign."""
    return compute("prmt.b32 $0, $1, $2, $3;", (low, high, tl.cast(selector, tl.uint32)))


@triton.jit
def bits_from(low, high, first):
    """32 bits of the two words, from bit `first % 32` on."""
    return compute("shf.r.wrap.b32 $0, $1, $2, $3;", (low, high, tl.cast(first, tl.uint32)))


@triton.jit
def uniform(word):
    """A word that all lanes agree on. Now the assembler knows it too, and that no branch on it diverges."""
    return tl.inline_asm_elementwise(
        "shfl.sync.idx.b32 $0, $1, 0, 31, -1;", "=r,r", (word,), word.dtype, False, 1
    )


@triton.jit
def sum_over_lanes(value, NEAREST: tl.constexpr, SPAN: tl.constexpr):
    """The sum over lanes `NEAREST` apart, within each `SPAN` of them. The whole warp must call it."""
    TEXT: tl.constexpr = "shfl.sync.bfly.b32 $0, $1, $2, 31, -1;"
    for doubling in tl.static_range(5):
        if (1 << doubling) >= NEAREST and (1 << doubling) < SPAN:
            operands = (value, tl.cast(1 << doubling, tl.int32))
            value += tl.inline_asm_elementwise(TEXT, "=f,f,r", operands, tl.float32, False, 1)
    return value


@triton.jit
def add_to(global_address, count):
    """Atomically, to 64 bits. Returns what was there before."""
    TEXT: tl.constexpr = "atom.global.gpu.relaxed.add.u64 $0, [$1], $2;"
    return tl.inline_asm_elementwise(TEXT, "=l,l,l", (global_address, count), tl.int64, False, 1)

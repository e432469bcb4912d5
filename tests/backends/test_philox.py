"""Philox4x32-7, in each language, against the known answers that Random123 publishes in `kat_vectors`."""

import subprocess

import pytest
import torch

from structdrop._backends.native import toolchain
from structdrop._backends.reference import draws
from tests.support import targets

# counter, key, answer
KNOWN = [
    ([0, 0, 0, 0], [0, 0], [0x5F6FB709, 0x0D893F64, 0x4F121F81, 0x4F730A48]),
    ([0xFFFFFFFF] * 4, [0xFFFFFFFF] * 2, [0x5207DDC2, 0x45165E59, 0x4D8EE751, 0x8C52F662]),
    (
        [0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344],
        [0xA4093822, 0x299F31D0],
        [0x4DFCCABA, 0x190A87F0, 0xC47362BA, 0xB6B5242A],
    ),
]


def as_int64(words):
    return torch.tensor(words).to(torch.int32).view(torch.int64)


@pytest.mark.parametrize(("counter", "key", "answer"), KNOWN)
def test_reference(counter, key, answer):
    assert [int(word) for word in draws.philox(as_int64(key), list(torch.tensor(counter)))] == answer


@pytest.mark.parametrize("name", [targets.parameter("triton-ptx"), targets.parameter("triton-gpu")])
def test_triton(name):
    from tests.backends.philox_kernel import philox_kernel

    for counter, key, answer in KNOWN:
        words = torch.zeros(4, dtype=torch.int64, device=targets.ALL[name].device)
        with targets.ALL[name].active():
            philox_kernel[(1,)](as_int64(key + counter).to(words.device), words, enable_fp_fusion=True)
        assert words.tolist() == answer


def test_cpp_on_scalars_and_on_vectors(tmp_path):
    source = r"""
        #include <iostream>
        #include "cpu/simd.h"
        using namespace structdrop;
        int main() {
          for (uint64_t key, group, plane; std::cin >> key >> group >> plane;) {
            uint32_t one[] = {uint32_t(group), uint32_t(group >> 32), uint32_t(plane), uint32_t(plane >> 32)};
            philox(key, one);
            for (uint32_t word : one) std::cout << word << ' ';
            Words many[4];  // the counter is lane 3's, so that getting there from zero carries
            draw_words(key, group - 3, lane_numbers(), plane - 3, lane_numbers(), many);
            for (Words word : many) std::cout << word[3] << ' ';
          }
        }"""
    program = tmp_path / "philox"
    compiler = [
        *toolchain.cxx(),
        "-std=c++17",
        "-Wno-psabi",
        f"-I{toolchain.SOURCES}",
        "-xc++",
        "-",
        "-o",
        program,
    ]
    subprocess.run(compiler, input=source, text=True, check=True)
    lines = " ".join(
        str(value % 2**64) for counter, key, _ in KNOWN for value in as_int64(key + counter).tolist()
    )
    printed = subprocess.check_output(program, input=lines, text=True)
    assert [int(word) for word in printed.split()] == [word for _, _, answer in KNOWN for word in answer * 2]

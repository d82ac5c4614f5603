import os
import subprocess
from importlib.resources import files

import pytest

from fastdeploy_lite.layout_header import CONSTANTS, STRUCTS, parse
from fastdeploy_lite.model_executor.ops.layout import record


def test_the_header_is_read_as_the_compiler_reads_it():
    claims = [f"int({name}) == {value}" for name, value in CONSTANTS.items()]
    for struct in STRUCTS:
        claims.append(f"sizeof({struct}) == {record(struct).itemsize}")
        for name, (dtype, offset) in record(struct).fields.items():
            item = f"std::remove_extent_t<decltype({struct}::{name})>"
            claims += [
                f"offsetof({struct}, {name}) == {offset}",
                f"sizeof({struct}::{name}) == {dtype.itemsize}",
                f"std::is_floating_point_v<{item}> == {int(dtype.base.kind == 'f')}",
                f"std::is_unsigned_v<{item}> == {int(dtype.base.kind == 'u')}",
            ]
    lines = ["#include <cstddef>", "#include <type_traits>", "using namespace fd;"]
    lines += [f"static_assert({claim});" for claim in claims]
    header = files("fastdeploy_lite") / "layout.h"
    command = [os.environ.get("CXX", "g++"), "-std=c++17", "-fsyntax-only", "-include", header, "-xc++", "-"]
    subprocess.run(command, input="\n".join(lines), text=True, check=True)


@pytest.mark.parametrize(
    "code",
    [
        "struct A { int32_t a, b; };",
        "struct A { int32_t a : 4; };",
        "struct A { int32_t* a; };",
        "struct A { long a; };",
        "struct A { alignas(16) float a; };",
        "struct A { int32_t a; } __attribute__((packed));",
        "#pragma pack(1)\nstruct A { int32_t a; };",
        "struct A {\n#if 0\nint32_t a;\n#endif\nint32_t b; };",
        "constexpr int kA = 2; struct A { int32_t a[kA + 1]; };",
        "constexpr int kA = 1 << 4;",
        "enum A : uint8_t { kA };",
        "enum A : int32_t { kA, kB = kA };",
    ],
)
def test_what_could_be_misread_is_refused(code):
    with pytest.raises(ValueError, match="cannot read"):
        parse(f"namespace fd {{\n{code}\n}}")

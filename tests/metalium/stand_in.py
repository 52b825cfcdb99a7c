"""Make Debian's RISC-V GCC stand in for SFPI, Tenstorrent's compiler, in the ttnn of this Python. It is for simulators.

    python tests/metalium/stand_in.py ROOT

ROOT is where gcc-riscv64-unknown-elf, its binutils, libnewlib-dev and libstdc++-arm-none-eabi-dev are unpacked. The
last two give only headers. ttnn's kernels that use the vector unit do not compile with it.
"""

import importlib.util
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

# It translates SFPI's options, and replaces the three objects of the wheel that hold another GCC's bytecode.
COMPILER = r"""#!/bin/bash
gcc={tools}g++ sfpi={sfpi} options=() links=yes
for option in "$@"; do
  case $option in
    --version) exec "$gcc" --version ;;
    -mcpu=tt-wh-tensix) options+=(-march=rv32im_zicsr -mabi=ilp32 -D__riscv_xtttensixwh=1) ;;
    -mcpu=tt-bh-tensix) options+=(-march=rv32ima_zicsr_zba_zbb -mabi=ilp32 -D__riscv_xtttensixbh=1) ;;
    -mcpu=tt-wh*) options+=(-march=rv32im_zicsr -mabi=ilp32) ;;
    -mcpu=tt-bh*) options+=(-march=rv32ima_zicsr_zba_zbb -mabi=ilp32) ;;
    -std=c++17) options+=(-std=c++20) ;;
    -ftt-* | -mtt-* | -mno-tt-* | -Wall | -Werror) ;;
    -c | c++-header) links=no options+=("$option") ;;
    */hw/lib/*/noc.o | */hw/lib/*/tdma_xmov.o | */hw/lib/*/substitutes.o)
      options+=("$sfpi/lib/${{option#*/hw/lib/}}") ;;
    *) options+=("$option") ;;
  esac
done
if [ $links = yes ]; then
  options+=(-nostdlib "$sfpi/lib/strings.o" "$("$gcc" -march=rv32im -mabi=ilp32 -print-libgcc-file-name)")
fi
exec "$gcc" -w -fpermissive -fno-jump-tables '-Dstatic_assert(...)=static_assert(true)' -B"$sfpi/tools/" \
  -isystem "$sfpi/include" -isystem {cxx} -isystem {cxx}/arm-none-eabi -idirafter {newlib} "${{options[@]}}"
"""
ASSEMBLER = '#!/bin/sh\nexec {tools}as {sfpi}/tools/ttinsn.s "$@"\n'

# A Tensix instruction stands among RISC-V's, rotated left by two bits.
TTINSN = r""".macro .ttinsn word
.word (((\word) << 2) & 0xfffffffc) | (((\word) >> 30) & 3)
.endm
"""
SFPI = "#pragma once\nnamespace sfpi { constexpr unsigned SFPLOADI_MOD0_FLOATB = 0; }\n"
REPLAYS = """#pragma once
#include <cstdint>
extern volatile std::uint32_t __instrn_buffer[];
namespace lltt {
enum ExecBool : bool { NoExec, Exec };
constexpr std::uint32_t replay_insn(unsigned first, unsigned count) { return 4u << 24 | first << 14 | count << 4; }
inline void replay(unsigned first, unsigned count) { __instrn_buffer[0] = replay_insn(first, count); }
template <ExecBool also_run = NoExec> inline void record(unsigned first, unsigned count) {
    __instrn_buffer[0] = replay_insn(first, count) | also_run << 1 | 1;
}
}
"""
STRINGS = """
extern "C" [[gnu::weak]] void* memset(void* to, int value, unsigned count) {
    for (unsigned n = 0; n < count; n++) static_cast<volatile char*>(to)[n] = value;
    return to;
}
extern "C" [[gnu::weak]] void* memcpy(void* to, const void* from, unsigned count) {
    for (unsigned n = 0; n < count; n++) static_cast<volatile char*>(to)[n] = static_cast<const char*>(from)[n];
    return to;
}
"""


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    path.chmod(0o755 if text.startswith("#!") else 0o644)


def compile_support(ttnn, compiler, library):
    hardware, plain = ttnn / "tt_metal/hw", [compiler, "-Os", "-fno-exceptions", "-c"]
    write(library / "strings.cpp", STRINGS)
    subprocess.run([*plain, "-mcpu=tt-wh", library / "strings.cpp", "-o", library / "strings.o"], check=True)
    for chip, short in (("wormhole", "wh"), ("blackhole", "bh")):
        family, firmware = hardware / "inc/internal/tt-1xx", hardware / "firmware/src/tt-1xx"
        folders = [ttnn, ttnn / "tt_metal", ttnn / "tt_metal/hostdevcommon/api", hardware / "inc", family]
        folders += [family / chip / part for part in ("", "noc", "wormhole_b0_defines")]
        options = ["-std=c++17", "-flto", "-fno-tree-loop-distribute-patterns", f"-mcpu=tt-{short}"]
        options += ["-DTENSIX_FIRMWARE", f"-DARCH_{chip.upper()}", *(f"-I{folder}" for folder in folders)]
        (library / chip).mkdir()
        for source in (firmware / chip / "noc.c", firmware / "tdma_xmov.c", hardware / "toolchain/substitutes.cpp"):
            subprocess.run([*plain, *options, source, "-o", library / chip / f"{source.stem}.o"], check=True)


def main(root):
    ttnn, usr = Path(importlib.util.find_spec("ttnn").origin).parent, Path(root).resolve() / "usr"
    sfpi, newlib = ttnn / "runtime/sfpi", usr / "include/newlib"
    if sfpi.exists() and not (sfpi / "tools/ttinsn.s").exists():
        sys.exit(f"{sfpi} is the real SFPI, which needs no stand-in")
    shutil.rmtree(sfpi, ignore_errors=True)
    (cxx,) = (newlib / "c++").iterdir()
    paths = {"tools": usr / "bin/riscv64-unknown-elf-", "sfpi": sfpi, "cxx": cxx, "newlib": newlib}
    quoted = {name: shlex.quote(str(path)) for name, path in paths.items()}
    write(sfpi / "tools/ttinsn.s", TTINSN)
    write(sfpi / "tools/as", ASSEMBLER.format(**quoted))
    write(compiler := sfpi / "compiler/bin/riscv-tt-elf-g++", COMPILER.format(**quoted))
    write(sfpi / "include/sfpi.h", SFPI)
    write(sfpi / "include/lltt.h", REPLAYS)
    compile_support(ttnn, compiler, sfpi / "lib")


if __name__ == "__main__":
    main(*sys.argv[1:])

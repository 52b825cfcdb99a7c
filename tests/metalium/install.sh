#!/usr/bin/env bash
# install.sh FOLDER: a Python 3.12 with Corelane, ttnn and wolfpine, and Debian's RISC-V GCC in place of SFPI.
set -euo pipefail
repository=$(cd "$(dirname "$0")/../.." && pwd)
mkdir -p "$1" && cd "$1"

if python3.12 -c 'import ensurepip' 2>/dev/null; then
  python3.12 -m venv python
elif command -v micromamba >/dev/null; then
  micromamba create -q -y -p "$PWD/python" -c conda-forge python=3.12 pip
else
  echo "This needs python3.12, or micromamba to install it." >&2
  exit 1
fi
python/bin/python -m pip install -q -e "$repository[ttnn,wormhole]" pytest

# The packages are unpacked here, and nothing is installed on the system.
packages=(gcc-riscv64-unknown-elf binutils-riscv64-unknown-elf libnewlib-dev libstdc++-arm-none-eabi-dev)
if ! apt-get download -qq "${packages[@]}" 2>/dev/null; then
  $([ "$(id -u)" = 0 ] || echo sudo -n) apt-get update -qq
  apt-get download -qq "${packages[@]}"
fi
for package in ./*.deb; do
  dpkg -x "$package" gcc && rm "$package"
done
python/bin/python "$repository/tests/metalium/stand_in.py" gcc

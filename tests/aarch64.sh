#!/bin/sh
# Makes FOLDER/python, which is Debian's Python for arm64 under qemu-user, with the packages that the host's tests need.
# Only qemu is installed on this system. It needs Debian, and a pip to download wheels with: aarch64.sh FOLDER PIP
set -eu
mkdir -p "$1/apt/lists/partial" "$1/apt/archives/partial"
folder=$(cd "$1" && pwd)
pip=$2

if ! command -v qemu-aarch64 >/dev/null; then
    as_root=$([ "$(id -u)" = 0 ] || echo sudo)
    $as_root apt-get update -qq
    $as_root apt-get install -qq -y --no-install-recommends qemu-user
fi

touch "$folder/apt/status"
arm_apt() {
    apt-get -qq -o APT::Architecture=arm64 -o APT::Architectures=arm64 -o Debug::NoLocking=1 \
        -o Dir::State::lists="$folder/apt/lists" -o Dir::State::status="$folder/apt/status" -o Dir::Cache="$folder/apt" "$@"
}
arm_apt update
arm_apt install -y --download-only --no-install-recommends python3 libstdc++6
for package in "$folder"/apt/archives/*.deb; do
    dpkg-deb -x "$package" "$folder/root"
done
[ -e "$folder/root/lib" ] || ln -s usr/lib "$folder/root/lib"

# The project itself comes from the checkout, so only what it depends on is installed.
version=$(readlink "$folder/root/usr/bin/python3" | sed s/python//)
python3 -c 'import tomllib; print(*tomllib.load(open("pyproject.toml", "rb"))["project"]["dependencies"], sep="\n")' |
    "$pip" install -q --upgrade --target "$folder/root/usr/lib/python3/dist-packages" --only-binary :all: \
        --python-version "$version" --platform manylinux_2_28_aarch64 --platform manylinux2014_aarch64 -r /dev/stdin pytest
echo "$PWD" >"$folder/root/usr/lib/python3/dist-packages/checkout.pth"

# It passes itself off as the interpreter, so that child processes are emulated too.
cat >"$folder/python" <<END
#!/bin/sh
exec qemu-aarch64 -cpu neoverse-n1 -L "$folder/root" -E PYTHONHOME="$folder/root/usr" -0 "\$0" \\
    "$folder/root/usr/bin/python$version" "\$@"
END
chmod +x "$folder/python"

#!/usr/bin/env bash
# Builds the ops for 64-bit Arm and runs their tests under QEMU, on an x86 machine with Debian.
# An argument chooses among the tests, as pytest's -k does. Needs root if QEMU or the cross compiler is missing.
source "$(dirname "$0")/environment.sh"
cd "$root"
arm=$root/.venv/arm
paddle=paddlepaddle==3.2.2 # PyPI has no later one for Linux on Arm
compiler=aarch64-linux-gnu-g++

if ! hash qemu-aarch64 $compiler make 2>/dev/null; then
  apt-get update
  apt-get install --yes --no-install-recommends qemu-user g++-aarch64-linux-gnu make
fi

# With GLib's own allocator, QEMU can hang when a program that has threads forks.
arm_python() {
  G_SLICE=always-malloc PYTHONPATH=$arm/wheels qemu-aarch64 -cpu cortex-a72 -L "$arm" "$arm/usr/bin/python3" -s "$@"
}

# Debian's packages are only unpacked, and apt keeps its lists beside them, so the system gains no architecture.
install_arm() {
  local apt=(apt-get -o APT::Architecture=arm64 -o APT::Architectures=arm64 -o Dir::State="$arm/apt"
    -o Dir::State::status=/dev/null -o Dir::Cache="$arm/apt" -o Debug::NoLocking=true)
  rm -rf "$arm" .venv/build_arm_ops.done && mkdir -p "$arm"/{apt/{lists,archives}/partial,usr/lib} &&
    ln -s usr/lib "$arm/lib" && "${apt[@]}" update &&
    "${apt[@]}" install --yes --download-only --no-install-recommends python3-pip libpython3-dev libstdc++6 libgomp1 ||
    return
  for package in "$arm"/apt/archives/*.deb; do
    dpkg-deb --fsys-tarfile "$package" | tar --extract --keep-directory-symlink -C "$arm" || return
  done
  rm -rf "$arm/apt"
  grep --no-filename -v ^paddlepaddle== requirements/{serve,test}.lock >"$arm/versions" &&
    arm_python -m pip install --no-compile --target "$arm/wheels" --constraint "$arm/versions" \
      $paddle setuptools msgspec pydantic pytest hypothesis scipy
}

# Paddle's build silences all warnings, so make looks for them. The library's name keeps it apart from x86's.
build_arm_ops() {
  local -x CXX=$compiler CPPFLAGS="-idirafter $arm/usr/include"
  make --silent -C custom_ops BUILT=../.venv/arm/kernels ../.venv/arm/kernels/cpu.so &&
    serve_python=arm_python build_ops
}

mkdir -p .venv
{
  flock 9
  when_changed install_arm "Installing Python and Paddle for Arm (first run only)..." \
    requirements/{serve,test}.lock scripts/test_arm.sh
  compgen -G "fastdeploy_lite/model_executor/ops/*aarch64*.so" >/dev/null || rm -f .venv/build_arm_ops.done
  when_changed build_arm_ops "Building the custom ops for Arm..." setup.py custom_ops fastdeploy_lite/layout.h
} 9>.venv/lock

elsewhere="avx or emulated or gpu or refused_alike" # these need x86 or the GPU's emulator
arm_python -m pytest --quiet -p no:cacheprovider -k "not ($elsewhere) and (${1:-test})" \
  tests/model_executor/test_{ops,delta_rule,cpu_ops,checks,quantization,sampling,post_process_normal,threads}.py

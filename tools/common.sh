# shellcheck shell=bash
# Set-up and build steps that the scripts beside this file share. Each step does nothing if its result is there.

root=$(cd "$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")/.." && pwd)
build=$(realpath -m "${STOKER_BUILD:-$root/build}")
venv=$root/.deps/venv
cores=${CMAKE_BUILD_PARALLEL_LEVEL:-$(nproc)}
llvm_version=22
# For pytest. Most tests spend half of their time waiting for processes.
# shellcheck disable=SC2034
in_parallel=(--numprocesses $((cores < 8 ? cores + 1 : 8)) --dist loadfile)

say() { printf '==> %s\n' "$*" >&2; }

die() {
  printf '%s: %s\n' "$(basename "$0")" "$*" >&2
  exit 1
}

have() { command -v "$1" >/dev/null; }

# A script's help is the comment at its top.
show_help() { sed -n '2,/^[^#]/s/^# \?//p' "$0"; }

has_gpu() { [[ -e /dev/nvidiactl ]]; }

as_root() {
  if ((EUID == 0)); then "$@"; else sudo "$@"; fi
}

is_installed() { [[ $(dpkg-query --show --showformat '${db:Status-Status}\n' "$1" 2>/dev/null) == installed* ]]; }

apt_offers() { [[ $(LC_ALL=C apt-cache policy "$1") == *Candidate:\ [0-9]* ]]; }

# first_that TEST "a|b": prints the first of the alternatives that passes.
first_that() {
  local name
  for name in ${2//|/ }; do
    if "$1" "$name"; then
      echo "$name"
      return
    fi
  done
  return 1
}

# apt_install "a|b"...
apt_install() {
  local choice missing=() chosen=()
  if ! have apt-get; then
    say "This is not Debian or Ubuntu. If the build fails, install the equivalents of: $*"
    return
  fi
  for choice; do first_that is_installed "$choice" >/dev/null || missing+=("$choice"); done
  ((${#missing[@]} > 0)) || return 0
  ((EUID == 0)) || have sudo || die "there is no sudo; install these packages as root: ${missing[*]%%|*}"

  as_root apt-get update -qq || say "apt could not refresh its lists; trying those it has"
  for choice in "${missing[@]}"; do chosen+=("$(first_that apt_offers "$choice" || echo "${choice%%|*}")"); done
  say "Installing with apt: ${chosen[*]}"
  as_root env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "${chosen[@]}" >/dev/null ||
    die "apt could not install: ${chosen[*]}"
}

# install_packages GROUP...
install_packages() {
  local choice group wanted=()
  while read -r choice group; do
    if [[ -n $choice && $choice != '#'* && " $* " == *" ${group:-build} "* ]]; then wanted+=("$choice"); fi
  done <"$root/tools/packages.txt"
  apt_install "${wanted[@]}"
}

ensure_venv() { [[ -x $venv/bin/pip ]] || python3 -m venv --clear "$venv"; }

pip_install() { "$venv/bin/python" -m pip install --quiet --disable-pip-version-check --no-compile "$@"; }

install_python_packages() {
  local pinned=$root/tests/requirements.txt installed=$venv/requirements.txt
  ! cmp -s "$pinned" "$installed" || return 0
  say "Installing tests/requirements.txt into .deps/venv (PyTorch makes it about 5 GB)"
  ensure_venv
  pip_install --requirement "$pinned"
  cp "$pinned" "$installed"
}

# llvm_tool NAME: prints the program's path. Its verdicts differ between versions, so where apt lacks ours, as on
# Ubuntu 24.04, it comes from PyPI.
llvm_tool() {
  local program=$1-$llvm_version
  if ! have "$program" && [[ ! -x $venv/bin/$1 ]]; then
    if have apt-get && apt_offers "$program"; then
      apt_install "$program" >&2
    else
      say "Installing $1 $llvm_version into .deps/venv"
      pip_install "$1==$llvm_version.1.8" >&2
    fi
  fi
  command -v "$program" || command -v "$venv/bin/$1"
}

# The versions of CRIU that the tests of snapshots have passed with. Only these are fetched, or put into packages.
tested_criu=(4.2 4.2.1)

is_tested_criu() { [[ -n $1 && " ${tested_criu[*]} " == *" $1 "* ]]; }

criu_version() { "$1" --version 2>/dev/null | sed -n 's/^Version: //p'; }

ensure_own_criu() { is_tested_criu "$(criu_version "$root/.deps/criu/criu")" || "$root/tools/get-criu"; }

# The system's own will do, from 4.2 on. Earlier versions start, or even pass `criu check`, and then fail to dump a
# server on a current kernel.
ensure_criu() {
  local version
  version=$(PATH=$PATH:/usr/local/sbin:/usr/sbin criu_version criu) || true
  printf '4.2\n%s\n' "$version" | sort -VC || ensure_own_criu
}

cuda_tool() { PATH=$PATH:/usr/local/cuda/bin command -v "$1"; }

ensure_cutlass() {
  cuda_tool nvcc >/dev/null || return 0
  ensure_venv && PYTHON=$venv/bin/python "$root/tools/get-cutlass"
}

ensure_cuda_tile() {
  cuda_tool nvcc >/dev/null || return 0
  ensure_venv && PYTHON=$venv/bin/python "$root/tools/get-cuda-tile"
}

ensure_llama_server() { ensure_venv && PYTHON=$venv/bin/python "$root/tools/get-llama-server"; }

ensure_xgrammar() { ensure_venv && PYTHON=$venv/bin/python "$root/tools/get-xgrammar"; }

# configure FOLDER [CMAKE_OPTION...]
configure() {
  local log
  ensure_xgrammar || die "cannot build XGrammar, which the engine needs for structured output"
  log=$(cmake -S "$root" -B "$1" -G Ninja "${@:2}" 2>&1) || die "cannot configure the build:"$'\n'"$log"
}

# compile FOLDER [TARGET...]
compile() {
  local targets=("${@:2}")
  cmake --build "$1" --parallel "$cores" --target "${targets[@]:-all}"
}

# build_stoker [CMAKE_OPTION...]
build_stoker() {
  ensure_cutlass || say "Going on without CUTLASS: Hopper will use the slower, portable kernels"
  say "Building in $build"
  configure "$build" -DSTOKER_PCH=ON "$@"
  compile "$build"
  if has_gpu && [[ ! -e $build/libexec/stoker/stoker-cuda.so ]]; then
    say "This host has a GPU but no nvcc of CUDA 13, so the built-in engine can use only the CPU. Install" \
      "cuda-toolkit-13-0 from NVIDIA's apt repository (the distribution's own is too old), and run this again."
  fi
}

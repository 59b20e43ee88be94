# The other scripts source this file, which moves to the root of the checkout and defines their shared functions.
#
# `prepare [EXTRAS]` installs the checkout into .venv, or into $FASTMC_VENV, and activates that environment.
# EXTRAS is a list such as "test,lint".

cd "$(dirname "${BASH_SOURCE[0]}")/.."

has_toolchain() {
    command -v "${CXX:-c++}" >/dev/null && python3 -c '
import ensurepip, os, sysconfig
assert os.path.exists(sysconfig.get_paths()["include"] + "/Python.h")' 2>/dev/null
}

apt_install() {
    local as_root=()
    [ "$(id -u)" = 0 ] || as_root=(sudo)
    if ! command -v apt-get >/dev/null; then
        echo "Please install what Debian calls: $*" >&2
        return 1
    fi
    echo "Installing with apt-get: $*"
    "${as_root[@]}" apt-get update -qq && "${as_root[@]}" apt-get install -y -qq "$@"
}

prepare() {
    local venv=${FASTMC_VENV:-.venv} extras=${1:-} checksum download
    has_toolchain || apt_install g++ python3-dev python3-venv
    [ -x "$venv/bin/pip" ] || python3 -m venv "$venv"
    source "$venv/bin/activate"
    # The install below leaves the bytecode to Python. If Python could not write it, every process would compile torch.
    unset PYTHONDONTWRITEBYTECODE
    # pip would rebuild the native modules on every call, so it runs only when this checksum of its inputs changes.
    checksum=$({
        echo "$PWD $extras ${FASTMC_CUDA:-auto} ${TORCH_CUDA_ARCH_LIST:-}"
        find csrc setup.py pyproject.toml -type f | sort | xargs cat
    } | cksum)
    if [ "$(cat "$venv/fastmc-built" 2>/dev/null)" != "$checksum" ] || ! compgen -G '_fastmc_cpu*.so' >/dev/null; then
        echo "Installing fastmc into $venv. The first time, this downloads torch and takes some minutes."
        # The build does not need torch, so torch downloads meanwhile. --no-compile skips the bytecode of the many
        # modules that are never imported.
        pip install --quiet --no-compile torch &
        download=$!
        pip install --quiet --no-deps --editable . || { wait "$download"; return 1; }
        wait "$download"
        pip install --quiet --no-compile "fastmc${extras:+[$extras]}"
        echo "$checksum" >"$venv/fastmc-built"
    fi
}

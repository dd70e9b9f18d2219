# shellcheck shell=bash
# Sourced by the other scripts.

fail() {
    echo "$0: $*" >&2
    exit 1
}

python=${PYTHON:-python3}
"$python" -c 'import sys; sys.exit(sys.version_info < (3, 10))' ||
    fail "needs Python 3.10 or later; name one in PYTHON"
command -v cargo >/dev/null || fail "needs Rust; see https://rustup.rs"

make_venv() {
    [ -x "$1/bin/pip" ] || "$python" -m venv "$1" ||
        fail "could not make $1; on Debian and Ubuntu, install python3-venv"
}

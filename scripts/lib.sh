# What the test scripts share. Source it from the root of the checkout.
# shellcheck shell=bash

shopt -s inherit_errexit
cache=${XDG_CACHE_HOME:-$HOME/.cache}/ringfold-test
# shellcheck disable=SC2034
target=$(realpath -m "${CARGO_TARGET_DIR:-target}")
mkdir -p "$cache"

# Installs those of these Debian packages that are missing.
apt_install() {
    local missing=() root=() package
    for package; do
        [ "$(dpkg-query -Wf '${db:Status-Status}' "$package" 2>/dev/null)" = installed ] || missing+=("$package")
    done
    [ ${#missing[@]} -gt 0 ] || return 0
    [ "$(id -u)" = 0 ] || root=(sudo)
    "${root[@]}" apt-get update -qq
    "${root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends "${missing[@]}" >/dev/null
}

# conda_prefix NAME PACKAGE...: installs packages from conda-forge once, and prints where they are.
conda_prefix() {
    local prefix=$cache/$1
    shift
    if [ "$(cat "$prefix/.packages" 2>/dev/null)" != "$*" ]; then
        command -v micromamba >/dev/null || { echo "micromamba is needed to install $*" >&2; return 1; }
        rm -rf "$prefix"
        micromamba create --quiet --yes --prefix "$prefix" --override-channels --channel conda-forge "$@" >&2
        echo "$*" >"$prefix/.packages"
    fi
    echo "$prefix"
}

# Installs a Rust toolchain with the standard library's source and the other platforms' targets, and prints where it is.
rust_with_source() {
    local rust=1.94.0
    conda_prefix "rust-$rust" {rust,rust-src}=$rust \
        rust-std-{aarch64-unknown-linux-gnu,aarch64-apple-darwin,x86_64-pc-windows-msvc}=$rust
}

# wheels NAME REQUIREMENT...: unpacks wheels once, and prints where they are.
wheels() (
    folder=$cache/$1
    shift
    exec 4>"$folder.lock"
    flock 4
    if [ "$(cat "$folder/.packages" 2>/dev/null)" != "$*" ]; then
        rm -rf "$folder"
        python3 -m pip install --quiet --only-binary :all: --target "$folder" "$@" >&2
        echo "$*" >"$folder/.packages"
    fi
    echo "$folder"
)

# Reads cargo's JSON messages, and prints the path of the last program called $1.
executable() {
    grep -E "\"executable\":\"[^\"]*/$1-[0-9a-f]+(\.exe)?\"" | tail -1 | sed -E 's/.*"executable":"([^"]*)".*/\1/'
}

# Calls step_NAME for each name, and says how long it took.
run_steps() {
    local step start
    for step; do
        declare -F "step_$step" >/dev/null || { echo "$0: there is no step \"$step\"" >&2; return 2; }
    done
    for step; do
        start=$SECONDS
        echo "== $step"
        "step_$step"
        echo "== $step passed in $((SECONDS - start)) s"
    done
}

# shellcheck shell=bash
# What the scripts share: installing what is missing, and building. Sourcing it enters the checkout.

script=$(readlink -f "$0")
cd "$(dirname "$script")/.." || exit

# Each Debian package, with a command that succeeds when its contents are there from any source.
declare -A probes=(
    [gcc]='command -v cc'
    [libc6-dev]='cc -E -include stdio.h -x c /dev/null'
    [meson]='command -v meson'
    [ninja-build]='command -v ninja'
    [pkg-config]='command -v pkg-config'
    [libcurl4-openssl-dev]='pkg-config --exists libcurl'
    [libjansson-dev]='pkg-config --exists jansson'
    [libmicrohttpd-dev]='pkg-config --exists libmicrohttpd'
    [libpcre2-dev]='pkg-config --exists libpcre2-8'
    [libssl-dev]='pkg-config --exists libcrypto'
    [libutf8proc-dev]='pkg-config --exists libutf8proc'
    [libxxhash-dev]='pkg-config --exists libxxhash'
    [libyaml-dev]='pkg-config --exists yaml-0.1'
    [libzip-dev]='pkg-config --exists libzip'
    [libzmq3-dev]='pkg-config --exists libzmq'
    [zlib1g-dev]='pkg-config --exists zlib'
    [libcriterion-dev]='pkg-config --exists criterion'
    [python3-venv]='python3 -m ensurepip --version'
    [python3-pip]='python3 -m pip --version'
    [dpkg-dev]='command -v dpkg-shlibdeps'
)
build_packages=(gcc g++ libc6-dev meson ninja-build pkg-config python3-pip libcurl4-openssl-dev
    libjansson-dev libmicrohttpd-dev libpcre2-dev libssl-dev libutf8proc-dev libxxhash-dev
    libyaml-dev libzip-dev libzmq3-dev zlib1g-dev)
cache=${XDG_CACHE_HOME:-${HOME:-/var/tmp}/.cache}/baton

bold='' plain=''
if [[ -t 1 && -z ${NO_COLOR:-} ]]; then
    bold=$'\e[1m' plain=$'\e[0m'
fi

heading() {
    printf '\n%s== %s%s\n' "$bold" "$1" "$plain"
}

# fail CAUSE HINT
fail() {
    printf 'error: %s\nhint: %s\n' "$1" "$2" >&2
    exit 2
}

# Prints the comment at the top of the script.
show_help() {
    sed -n '2,/^[^#]/s/^# \?//p' "$script"
}

# A package with no probe of its own is named after its command.
is_present() {
    ${probes[$1]:-command -v $1} &>/dev/null ||
        [[ $(dpkg-query --show --showformat '${db:Status-Status}' "$1" 2>/dev/null) == installed ]]
}

# install_missing [PACKAGE]...: those that the build needs, and these.
install_missing() {
    local package missing=() as_root=()
    for package in "${build_packages[@]}" "$@"; do
        is_present "$package" || missing+=("$package")
    done
    ((${#missing[@]})) || return 0

    command -v apt-get >/dev/null ||
        fail "these are missing, by their Debian names: ${missing[*]}" \
            "install this system's equivalents, and run this again"
    if ((EUID != 0)); then
        command -v sudo >/dev/null ||
            fail "packages are missing, and there is no sudo to install them with" \
                "as root, run: apt-get update && apt-get install ${missing[*]}"
        as_root=(sudo)
    fi
    heading "Installing with ${as_root[*]/%/ }apt-get: ${missing[*]}"
    "${as_root[@]}" apt-get update -qq
    "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive \
        apt-get install -qq --no-install-recommends "${missing[@]}" >/dev/null
}

# configure FOLDER [-DOPTION=VALUE]...: a folder that is already set up keeps its other options.
configure() {
    local again=() log
    if [[ -f $1/build.ninja ]]; then
        (($# > 1)) || return 0
        again=(--reconfigure)
    fi
    log=$(meson setup "${again[@]}" "$@" 2>&1) ||
        fail "Meson cannot set up $1:"$'\n'"$log" "docs/install.md says what the build needs"
    grep WARNING <<<"$log" || true
}

# prepare_python REQUIREMENTS: sets `python` to the interpreter of BATON_PYTHON, which is left as it
# is, or else to that of a cached virtual environment, with the requirements installed.
prepare_python() {
    python=${BATON_PYTHON:-$cache/venv}
    [[ -n ${BATON_PYTHON:-} && ! -d $python ]] || python=$python/bin/python
    if [[ -n ${BATON_PYTHON:-} ]]; then
        command -v "$python" >/dev/null ||
            fail "BATON_PYTHON is $BATON_PYTHON, and there is no Python there" \
                "give the absolute path of a virtual environment or its python, or unset it"
        return
    fi
    install_missing python3-venv
    heading "Installing what is missing of $1 into $cache/venv"
    "$python" -m pip --version &>/dev/null || python3 -m venv --clear "$cache/venv"
    "$python" -m pip install --quiet --requirement "$1"
}

# shellcheck shell=bash
# Ways to fetch a package without root. The caller sets $tools.

: "${tools:?}"

micromamba_release=https://github.com/mamba-org/micromamba-releases/releases/download/2.9.0-0

fail() {
    echo "install-tools: $*" >&2
    exit 1
}

have() {
    command -v "$1" >/dev/null
}

# Fetches micromamba from its makers, or from the mirror in $MICROMAMBA_RELEASE.
fetch_micromamba() {
    local platform url sum download=$tools/micromamba.part
    local advice="put micromamba, mamba or conda on PATH"
    case $(uname -sm) in
    "Linux x86_64") platform=linux-64 ;;
    "Linux aarch64") platform=linux-aarch64 ;;
    *) fail "cannot fetch micromamba for $(uname -sm); $advice" ;;
    esac
    have curl || fail "there is no curl to fetch micromamba with; $advice"
    url=${MICROMAMBA_RELEASE:-$micromamba_release}/micromamba-$platform
    curl -fsSL --connect-timeout 20 -o "$download" "$url" || fail "cannot fetch $url; $advice"
    sum=$(curl -fsSL --connect-timeout 20 "$url.sha256") || fail "cannot fetch $url.sha256; $advice"
    [[ $(sha256sum <"$download") == "${sum:0:64} "* ]] || fail "$url does not match its checksum"
    chmod +x "$download"
    mv "$download" "$tools/bin/micromamba"
}

# Makes the environment $tools/$1 with the conda-forge packages that follow.
conda_create() {
    local prefix=$tools/$1 conda
    shift
    if ! conda=$(type -P micromamba || type -P mamba || type -P conda); then
        conda=$tools/bin/micromamba
        [[ -x $conda ]] || fetch_micromamba
    fi
    rm -rf "$prefix"
    MAMBA_ROOT_PREFIX=$tools/conda-cache \
        "$conda" create --yes --quiet --prefix "$prefix" --override-channels --channel conda-forge "$@"
}

# Runs apt-get without root.
apt_get() {
    local apt=$tools/debian/apt options=(-qq -o "APT::Sandbox::User=$(id -un)")
    apt-get "${options[@]}" "$@" 2>/dev/null && return
    # The system's package lists are missing or stale, and only root may refresh them.
    options+=(-o "Dir::State::Lists=$apt/lists" -o "Dir::Cache=$apt/cache")
    mkdir -p "$apt/lists/partial" "$apt/cache/archives/partial"
    apt-get "${options[@]}" update >&2 || echo "install-tools: some package lists are unavailable" >&2
    apt-get "${options[@]}" "$@"
}

# Unpacks Debian packages into one folder, $tools/debian/$1, which is named after the first.
debian_unpack() {
    local folder=$tools/debian/$1 archive
    have apt-get || fail "there is no apt-get to fetch $1 with"
    rm -rf "$folder"
    mkdir -p "$folder"
    (cd "$folder" && apt_get download "$@") || fail "apt-get cannot fetch $*"
    for archive in "$folder"/*.deb; do
        dpkg -x "$archive" "$folder"
        rm "$archive"
    done
}

# Lists the packages that `apt-get install` would add, given these arguments.
debian_needs() {
    apt_get install --simulate --no-install-recommends "$@" | awk '$1 == "Inst" { print $2 }'
}

# Writes $tools/bin/$1, which runs the command that follows with the libraries in $tools/debian/$2.
debian_wrap() {
    local script=$tools/bin/$1 folder=$tools/debian/$2 libraries
    shift 2
    libraries=$(find "$folder" -name 'lib*.so*' -printf '%h\n' | sort -u | paste -sd:)
    printf '#!/usr/bin/env bash\nLD_LIBRARY_PATH=%q exec %s"$@"\n' "$libraries" "$(printf '%q ' "$@")" >"$script"
    chmod +x "$script"
}

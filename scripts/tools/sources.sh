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

# Unpacks the Debian package $1 into $tools/debian/$1.
debian_unpack() {
    local folder=$tools/debian/$1 apt=$tools/debian/apt
    local options=(-qq -o "APT::Sandbox::User=$(id -un)")
    rm -rf "$folder"
    mkdir -p "$folder"
    if ! (cd "$folder" && apt-get "${options[@]}" download "$1" 2>/dev/null); then
        # The system's package lists are missing or stale, and only root may refresh them.
        options+=(-o "Dir::State::Lists=$apt/lists" -o "Dir::Cache=$apt/cache")
        mkdir -p "$apt/lists/partial" "$apt/cache/archives/partial"
        apt-get "${options[@]}" update || echo "install-tools: some package lists are unavailable" >&2
        (cd "$folder" && apt-get "${options[@]}" download "$1") || fail "apt-get cannot fetch $1"
    fi
    dpkg -x "$folder"/*.deb "$folder"
}

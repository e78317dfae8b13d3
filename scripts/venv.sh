# shellcheck shell=bash
# Sourced by the other scripts. Sets $root, $tools and $python, and makes sure that $python has the project installed,
# with the extras in $extras. By default that is dev, which holds all the others.
#
#   PYTHON              the interpreter from which the environment is made (default python3)
#   PARITY_TORCH_INDEX  where torch comes from, such as https://download.pytorch.org/whl/cpu (default pip's own index)

torch_pin="torch==2.13.0"
root=$(dirname "$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")")
tools="$root/.tools"
python="$tools/venv/bin/python"
extras=${extras-dev}

# An install is current while the stamp holds this text. The first line tells a checkout that was moved or copied.
wanted_stamp="$root
$torch_pin
$(<"$root/pyproject.toml")"

stamp() { if [[ -x $python && -f $tools/stamp ]]; then printf '%s' "$(<"$tools/stamp")"; fi; }

is_installed() {
    local had=""
    if [[ -f $tools/extras ]]; then had=$(<"$tools/extras"); fi
    [[ $(stamp) == "$wanted_stamp" ]] && [[ -z $extras || $had == "$extras" || $had == dev ]]
}

# Runs a step, and shows what it printed only if it fails.
quietly() {
    "$@" >"$tools/install.log" 2>&1 && return 0
    echo
    tail -n 30 "$tools/install.log"
    return 1
}

# `set -e` does not reach into a function whose status is tested, so each step returns by itself.
install_project() {
    local base=${PYTHON:-python3} previous
    if ! "$base" -I -c 'import sys; sys.exit(sys.version_info < (3, 11))'; then
        echo "Python 3.11 or later is needed, and '$base' is not that. Name one with PYTHON."
        return 1
    fi
    # The lock belongs to descriptor 9, so it lasts while this shell or any child lives. macOS has no flock(1).
    mkdir -p "$tools" && exec 9>"$tools/lock" && "$base" -I -c 'import fcntl; fcntl.flock(9, fcntl.LOCK_EX)' || return
    is_installed && return 0
    previous=$(stamp)

    printf 'Setting up %s, once: ' "$tools/venv"
    rm -f "$tools/stamp" || return
    if [[ $previous != "$root"$'\n'* ]]; then # an interrupted pip can leave a package half written
        quietly "$base" -I -m venv --clear "$tools/venv" || return
    fi
    printf 'torch ... '
    quietly "$python" -I -m pip install ${PARITY_TORCH_INDEX:+--index-url "$PARITY_TORCH_INDEX"} "$torch_pin" || return
    printf 'parity%s ... ' "${extras:+[$extras]}"
    (cd "$root" && quietly "$python" -I -m pip install --editable ".${extras:+[$extras]}" "$torch_pin") || return
    # pip compiles what it copies, and an editable install copies nothing.
    quietly "$python" -I -m compileall -q "$root/src" "$root/harness" "$root/stubs" || return
    printf '%s' "$extras" >"$tools/extras"
    printf '%s' "$wanted_stamp" >"$tools/stamp"
    echo "done."
}

if ! is_installed; then
    trap 'exit 130' INT
    if ! (install_project) </dev/null >&2; then
        echo "Error: the set-up failed, for the reason above. Mend that and run this again." >&2
        exit 2
    fi
    trap - INT
fi

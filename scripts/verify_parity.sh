#!/usr/bin/env bash
# Checks the adapter against upstream's HEAD, as it is now. Further arguments go to `parity check`.
#
#   PRIME_RL_REPO  prime-rl's URL, or a local clone
#   WORK           the folder in which a URL's clone is kept
set -euo pipefail

if [[ -n ${WORK:-} ]]; then export PARITY_CACHE_DIR=$WORK; fi
exec "$(dirname "$(readlink -f "$0")")/parity" check --upstream-rev HEAD "$@"

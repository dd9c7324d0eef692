#!/usr/bin/env bash
# Set everything up, then send a real model's routing through an expert-parallel layer.
#
#   [RANKS=4] scripts/run.sh [arguments of `moempi run`]
set -euo pipefail
source "$(dirname "$0")/environment.sh"

ranks=${RANKS:-4}
[[ $ranks =~ ^[1-9][0-9]*$ ]] || die "RANKS is '$ranks'; wanted a whole number from 1 up"

enter_environment ""
exec mpiexec -n "$ranks" moempi run "$@"

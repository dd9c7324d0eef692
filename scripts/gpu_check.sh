#!/usr/bin/env bash
# Check moempi on a real GPU. Uses no network, and takes under 8 minutes.
#
#   [PYTHON=python3] scripts/gpu_check.sh [--wheels FOLDER] [--seconds 450]
#                                         [--steps NAME,...] [--out FOLDER] [--list]
#
# PYTHON must have CuPy; the default is .venv's, or else the one on the PATH. Whatever else it
# lacks, an MPI included, can be brought as wheels, which go into a temporary folder. moempi is
# taken from this checkout. gpu_steps.py does the rest.
set -uo pipefail
source "$(dirname "$0")/environment.sh"

wheels=
options=()
while (($#)); do
    if [[ $1 == --wheels ]]; then
        wheels=$(cd "${2:?--wheels needs a folder}" && pwd) || exit
        shift
    else
        options+=("$1")
    fi
    shift
done

if [[ -z ${PYTHON:-} && -x $venv/bin/python ]]; then PYTHON=$venv/bin/python; fi
python=$(find_python) || exit
[[ $python == /* ]] || python=$PWD/$python
allow_local_ranks
limit_blas_threads 4
export PATH=${python%/*}:$PATH PYTHONPATH=$root${PYTHONPATH:+:$PYTHONPATH} PYTHONUNBUFFERED=1

if [[ -n $wheels ]]; then
    scratch=$(mktemp -d)
    trap 'rm -rf "$scratch"' EXIT
    # Not --target, which drops an MPI wheel's library.
    timeout 120 "$python" -m pip install --quiet --no-index --no-deps --ignore-installed \
        --no-warn-script-location --prefix "$scratch/wheels" "$wheels"/*.whl </dev/null ||
        die "cannot install the wheels in $wheels"
    packages=$(find "$scratch/wheels" -maxdepth 4 -name '*-packages' -print -quit)
    export PYTHONPATH=$packages:$PYTHONPATH
    use_prefix "${packages%/lib*/python*}"
fi

# In the background, so that a signal to this script is passed on at once.
"$python" "$root/scripts/gpu_steps.py" --spent "$SECONDS" "${options[@]}" &
trap 'kill $! 2>/dev/null; wait $!; exit' INT TERM HUP
wait $!

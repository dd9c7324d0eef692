#!/usr/bin/env bash
# Check moempi on a real GPU, with no network. The steps are the tests in gpu_check/test_steps.py.
#
#   [PYTHON=python3] scripts/gpu_check.sh [--out build/gpu-check] [--seconds 450]
#                                         [--wheels FOLDER] [pytest arguments, such as -k speed]
set -uo pipefail
source "$(dirname "$0")/environment.sh"

out=$root/build/gpu-check seconds=450 wheels='' arguments=()
while (($#)); do
    case $1 in
    --out) out=${2:?--out needs a folder}; shift ;;
    --seconds) seconds=${2-}; shift ;;
    --wheels) wheels=${2:?--wheels needs a folder}; shift ;;
    *) arguments+=("$1") ;;
    esac
    shift
done
[[ $seconds =~ ^[1-9][0-9]*$ ]] || die "--seconds is '$seconds'; pass a whole number from 1 up"
mkdir -p -- "$out" && scratch=$(mktemp -d) && mkdir "$scratch/gpu-check" || exit
export GPU_CHECK_RESULTS=$scratch/gpu-check
summary=$GPU_CHECK_RESULTS/summary.txt

# Called every second, so that even SIGKILL leaves the summary and the archive.
save() {
    tar --warning=no-file-changed -czf - -C "$scratch" gpu-check >"$out/.draft"
    (($? <= 1)) && mv -- "$out/.draft" "$out/gpu-check.tar.gz"
    cp -- "$summary" "$out/.draft" && mv -- "$out/.draft" "$out/summary.txt"
}
trap 'save; say "Summary; the logs are in $out/gpu-check.tar.gz"; cat "$summary"; rm -r "$scratch"' EXIT
trap 'seconds=0' INT TERM HUP
echo "No step has run." >"$summary" && save

set_up() {
    if [[ -z ${PYTHON:-} && -x $venv/bin/python ]]; then PYTHON=$venv/bin/python; fi
    PYTHON=$(find_python) || return
    [[ $PYTHON == /* ]] || PYTHON=$PWD/$PYTHON
    allow_local_ranks && limit_blas_threads 4
    export PATH=${PYTHON%/*}:$PATH:${CUDA_PATH:-/usr/local/cuda}/bin
    export PYTHON PYTHONPATH=$root${PYTHONPATH:+:$PYTHONPATH} PYTHONUNBUFFERED=1
    if [[ $wheels ]]; then
        # Not --target, which drops an MPI wheel's library.
        "$PYTHON" -m pip install --quiet --no-index --no-deps --ignore-installed --no-compile \
            --no-warn-script-location --prefix "$scratch/wheels" -- "$wheels"/*.whl || return
        packages=$(find "$scratch/wheels" -maxdepth 4 -name '*-packages' -print -quit)
        PYTHONPATH=$packages:$PYTHONPATH && use_prefix "${packages%/lib*/python*}"
    fi
    "$PYTHON" -c 'import pytest, pytest_timeout, psutil'
}
set_up </dev/null 2>>"$summary" || exit 1

"$PYTHON" -m pytest "$root/scripts/gpu_check" -c /dev/null --rootdir="$root" --confcutdir="$root" \
    --disable-plugin-autoload -p pytest_timeout -p no:cacheprovider --timeout=$((seconds > 450 ? seconds / 5 : 90)) \
    --junitxml="$GPU_CHECK_RESULTS/steps.xml" -v --no-header --tb=no -rN "${arguments[@]}" </dev/null &
while kill -0 $! 2>/dev/null; do
    ((SECONDS < seconds)) || kill $! 2>/dev/null
    save; sleep 1
done
wait $!

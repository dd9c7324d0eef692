#!/usr/bin/env bash
# Check moempi on a real GPU. Uses no network, and takes under 8 minutes.
#
#   [PYTHON=python3] scripts/gpu_check.sh [--wheels FOLDER] [--seconds 450]
#
# PYTHON must have CuPy; the default is .venv's, or else the one on the PATH. Whatever else it
# lacks, an MPI included, can be brought as wheels, which go into a temporary folder. moempi is
# taken from this checkout. A step that the machine cannot run is listed as NOT RUN.
set -uo pipefail
source "$(dirname "$0")/environment.sh"

wheels=
seconds=450
while (($#)); do
    case $1 in
    --wheels) wheels=$(cd "${2:?--wheels needs a folder}" && pwd) || exit ;;
    --seconds) seconds=${2:-} ;;
    *) die "unknown argument '$1'; wanted --wheels FOLDER or --seconds N" ;;
    esac
    shift 2 || break
done
[[ $seconds =~ ^[1-9][0-9]*$ ]] || die "--seconds is '$seconds'; wanted a whole number from 1 up"

if [[ -z ${PYTHON:-} && -x $venv/bin/python ]]; then PYTHON=$venv/bin/python; fi
python=$(find_python) || exit
[[ $python == /* ]] || python=$PWD/$python
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$root" || exit
allow_local_ranks
limit_blas_threads 4
export PATH=${python%/*}:$PATH PYTHONPATH=$root${PYTHONPATH:+:$PYTHONPATH} PYTHONUNBUFFERED=1

table=()
failures=0
percent_given=0

record() { table+=("$(printf '%-34s %-8s %s' "$@")"); }

# limited PERCENT COMMAND...: run it in its share of the time, plus what earlier steps left over.
limited() {
    percent_given=$((percent_given + $1))
    local left=$((seconds * percent_given / 100 - SECONDS))
    timeout --kill-after=2 $((left > 0 ? left : 1)) "${@:2}" </dev/null
}

# step NAME PERCENT COMMAND...
step() {
    local start=$SECONDS status=0
    say "$1"
    limited "${@:2}" || status=$?
    case $status in
    0) record "$1" passed "$((SECONDS - start)) s" ;;
    124 | 137) record "$1" FAILED "stopped after $((SECONDS - start)) s; --seconds allows more" ;;
    *) record "$1" FAILED "exit status $status" ;;
    esac
    ((status == 0)) || failures=$((failures + 1))
}

# step_unless REASON NAME PERCENT COMMAND...: a step, unless there is a reason why it cannot run.
step_unless() {
    if [[ -z $1 ]]; then
        step "${@:2}"
    else
        percent_given=$((percent_given + $3))
        record "$2" "NOT RUN" "$1"
    fi
}

if [[ -n $wheels ]]; then
    # Not --target, which drops an MPI wheel's library.
    limited 8 "$python" -m pip install --quiet --no-index --no-deps --ignore-installed \
        --no-warn-script-location --prefix "$scratch/wheels" "$wheels"/*.whl ||
        die "cannot install the wheels in $wheels"
    packages=$(find "$scratch/wheels" -maxdepth 4 -name '*-packages' -print -quit)
    export PYTHONPATH=$packages:$PYTHONPATH
    use_prefix "${packages%/lib*/python*}"
fi

percent_given=8
gpus=$(timeout 30 "$python" -c 'import cupy; print(cupy.cuda.runtime.getDeviceCount())' 2>"$scratch/why")
[[ $gpus =~ ^[1-9][0-9]*$ ]] ||
    die "no GPU that $python can use, so nothing was checked: $(tail -n 1 "$scratch/why")"

# lacks MODULE...: says which of them cannot be found, or nothing.
lacks() {
    "$python" -c '
import importlib.util, sys
absent = [name for name in sys.argv[1:] if importlib.util.find_spec(name) is None]
print("needs " + ", ".join(absent) if absent else "")' "$@"
}

no_package=$(lacks numpy ml_dtypes numba mpi4py tqdm)
[[ -z $no_package ]] || die "moempi $no_package; install or bring (--wheels) what is missing"
timeout 30 "$python" -c 'from mpi4py import MPI' 2>"$scratch/why" ||
    die "mpi4py finds no MPI; install or bring (--wheels) mpich: $(tail -n 1 "$scratch/why")"
no_pytest=$(lacks pytest pytest_mpi hypothesis psutil)
no_launcher=
command -v mpiexec >/dev/null || no_launcher="needs mpiexec"

pytest=("$python" -m pytest -m gpu --quiet --tb=short --maxfail=10 --continue-on-collection-errors)
moempi=("$python" -m moempi)
first_gpu=${CUDA_VISIBLE_DEVICES:-0}
one_card=(env "CUDA_VISIBLE_DEVICES=${first_gpu%%,*}")
# NCCL refuses two ranks on one GPU, unless each claims to be on a host of its own.
apart=(env)
if ((gpus == 1)); then
    # shellcheck disable=SC2016
    apart=(env NCCL_SOCKET_IFNAME=lo NCCL_IB_DISABLE=1 sh -c 'NCCL_HOSTID=rank-$$ exec "$@"' sh)
fi

step_unless "$no_pytest" "gpu tests, 1 rank" 24 "${pytest[@]}"

sanitizer=$(PATH=$PATH:${CUDA_PATH:-/usr/local/cuda}/bin command -v compute-sanitizer)
no_sanitizer=$no_pytest
if [[ -z $sanitizer ]]; then
    no_sanitizer="needs compute-sanitizer"
elif ! limited 2 "$sanitizer" --error-exitcode=1 "$python" -c 'import cupy; cupy.zeros(1).get()'; then
    no_sanitizer="compute-sanitizer fails on a trivial program here"
fi
for tool in memcheck racecheck synccheck; do
    step_unless "$no_sanitizer" "compute-sanitizer $tool" 5 "$sanitizer" --tool $tool \
        --error-exitcode=1 "${pytest[@]}" --no-gpu-pool tests/test_same_bits.py
done

step_unless "$no_launcher" "moempi run, 2 ranks on one card" 4 \
    "${one_card[@]}" mpiexec -n 2 "${moempi[@]}" run --device gpu
step_unless "${no_launcher:-$no_pytest}" "gpu tests, 4 ranks on one card" 10 \
    "${one_card[@]}" mpiexec -n 4 "${pytest[@]}"

# shellcheck disable=SC2016
step_unless "$no_launcher" "moempi doctor" 4 bash -o pipefail -c '"$@" | tee "$0"' \
    "$scratch/doctor.json" mpiexec -n 2 "${apart[@]}" "${moempi[@]}" doctor --json
for transport in mpi cuda-mpi nccl; do
    # Without the doctor's word, only the transport that every MPI has is safe to try.
    unusable=$("$python" -c '
import json, sys
try:
    verdict = json.load(open(sys.argv[1]))["transports"][sys.argv[2]]
except (OSError, ValueError, KeyError):
    verdict = {"usable": sys.argv[2] == "mpi", "reason": "the doctor gave no verdict"}
print("" if verdict["usable"] else verdict["reason"] or "not usable")' "$scratch/doctor.json" $transport)
    step_unless "${no_launcher:-${no_pytest:-$unusable}}" "gpu tests over $transport, 2 ranks" 7 \
        env MOEMPI_TRANSPORT=$transport mpiexec -n 2 "${apart[@]}" "${pytest[@]}" tests/comm tests/parallel
done

step "moempi bench" 6 "${moempi[@]}" bench --device gpu --preset deepseek --rows local,round_trip --repeats 5
step "peers" 6 "$python" scripts/compare_peers.py --device gpu --preset deepseek --repeats 5

say "Summary"
printf '%s\n' "${table[@]}"
((failures == 0))

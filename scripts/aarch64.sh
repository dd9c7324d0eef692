# shellcheck shell=bash
# Makes an aarch64 Python that runs under qemu-user. Sourced after environment.sh.
#
# It needs Debian, and changes nothing outside $venv: qemu, Python and the emulated GPU's cross
# compiler are Debian's packages, unpacked under $venv/aarch64. The rest are wheels.
#
#   QEMU_CPU        the processor to emulate (default: neoverse-n1)
#   NUMBA_CPU_NAME  the one to compile for (default: neoverse-n1)

arm=${venv:?}/aarch64

# Compiling takes nearly all the time, up to minutes for one kernel and dtype. So only the sums run
# with every dtype, and the rest with bfloat16.
aarch64_files=(tests/devices/test_{barrier,rows,cpu_host,cpu_environment}.py tests/test_same_bits.py)
aarch64_files+=(tests/ops/test_{gate,fp8,unpermute}.py tests/parallel/test_fixed.py)
aarch64_cases="test_cpu_environment.py or test_barrier.py or test_same_bits.py or not emulated and not few_blocks and (
    test_scatters_rows or test_gathers_rows or test_sums_rows or test_sums_special or test_rounds_every
    or test_unpermute.py and (not_fused or 16_bit)
    or bfloat16 and (test_sums_twice or test_scatters_gradients or streaming_stores)
    or test_gate.py and bfloat16 and test_every_dtype
    or test_fp8.py and bfloat16 and (test_every_ or bad_value or bypasses) and not spelling
    or test_fixed.py and (test_steps or threads_share)
)"
aarch64_cases=${aarch64_cases//$'\n'/ }

# holds FOLDER NAME...: whether just these have been unpacked there, to the end.
holds() { [[ $(cat "$1/wanted" 2>/dev/null) == "${*:2}" ]]; }

# unpack_debian FOLDER ARCHITECTURE PACKAGE...: with all that they depend on.
unpack_debian() (
    folder=$1 architecture=$2
    shift 2
    holds "$folder" "$@" && exit
    say "Unpacking $* for $architecture"
    state=$(mktemp -d) || exit
    trap 'rm -rf "$state"' EXIT
    mkdir -p "$state"/{lists,archives}/partial
    touch "$state/status"
    apt=(apt-get -qq -o "APT::Architecture=$architecture" -o "APT::Architectures=$architecture")
    apt+=(-o "Dir::State=$state" -o "Dir::State::status=$state/status" -o "Dir::Cache=$state")
    apt+=(-o Dir::State::Lists=lists -o Dir::Cache::Archives=archives)
    apt+=(-o "APT::Sandbox::User=$(id -un)")
    { "${apt[@]}" update && "${apt[@]}" install --download-only --no-install-recommends "$@"; } ||
        die "apt-get could not fetch $* for $architecture"
    rm -rf "$folder"
    for package in "$state"/archives/*.deb; do
        dpkg-deb --extract "$package" "$folder" || die "cannot unpack ${package##*/}"
    done
    # Since Debian 13, no package brings this link.
    [[ -e $folder/lib ]] || ln -s usr/lib "$folder/lib"
    echo "$*" >"$folder/wanted"
)

# unpack_wheels FOLDER PYTHON_VERSION REQUIREMENT...
# `pip install --target` would lose the mpich wheel's library.
unpack_wheels() (
    folder=$1 version=$2
    shift 2
    holds "$folder" "$@" && exit
    say "Unpacking $* for aarch64"
    wheels=$(mktemp -d) || exit
    trap 'rm -rf "$wheels"' EXIT
    python -m pip download --quiet --dest "$wheels" --only-binary :all: --python-version "$version" \
        --platform=manylinux{2014,_2_{17..36}}_aarch64 "$@" || die "pip could not fetch $* for aarch64"
    rm -rf "$folder"
    for wheel in "$wheels"/*.whl; do
        python -m zipfile --extract "$wheel" "$folder" || die "cannot unpack ${wheel##*/}"
    done
    echo "$*" >"$folder/wanted"
)

# Make `python` the aarch64 one.
enter_aarch64() {
    local tool version pinned libraries
    for tool in apt-get dpkg dpkg-deb; do
        command -v $tool >/dev/null || die "the aarch64 stage needs Debian's $tool"
    done
    mkdir -p "$arm/bin"
    unpack_debian "$arm/host" "$(dpkg --print-architecture)" qemu-user g++-aarch64-linux-gnu || exit
    unpack_debian "$arm/debian" arm64 python3 libstdc++6 || exit
    version=$(readlink "$arm/debian/usr/bin/python3")
    # What shapes the kernels' code is as in $venv.
    read -ra pinned < <(python -c 'import sys, importlib.metadata as m
print(*(f"{it}=={m.version(it)}" for it in sys.argv[1:]))' numpy numba llvmlite ml_dtypes)
    unpack_wheels "$arm/wheels" "${version#python}" "${pinned[@]}" \
        mpi4py mpich tqdm tabulate threadpoolctl pytest pytest-mpi hypothesis psutil || exit

    # The host's programs use the libraries that came with them, but for the C library.
    rm -f "$arm"/host/{,usr/}lib/*-linux-gnu/lib{c,m,mvec,dl,rt,pthread,resolv}.so*
    libraries=$(printf '%s:' "$arm"/host/{,usr/}lib/*-linux-gnu)
    # A script, so that no binfmt_misc is needed. With -0 it is sys.executable too.
    cat >"$arm/bin/python" <<END
#!/bin/sh
export PYTHONHOME="$arm/debian/usr" PYTHONPATH="\${PYTHONPATH:+\$PYTHONPATH:}$arm/wheels"
LD_LIBRARY_PATH="${libraries%:}" exec "$arm/host/usr/bin/qemu-aarch64" -U LD_LIBRARY_PATH \\
    -L "$arm/debian" -0 "\$0" "$arm/debian/usr/bin/python3" "\$@"
END
    cat >"$arm/bin/g++" <<END
#!/bin/sh
LD_LIBRARY_PATH="${libraries%:}" exec "$arm/host/usr/bin/aarch64-linux-gnu-g++" --sysroot="$arm/host" "\$@"
END
    chmod +x "$arm"/bin/{python,g++}
    use_prefix "$(echo "$arm"/wheels/mpich-*.data/data)"
    export PATH=$arm/bin:$PATH PYTHONNOUSERSITE=1 NUMBA_CACHE_DIR=$arm/numba
    unset PYTHONPATH PYTHONDONTWRITEBYTECODE
    # LLVM would read the host's /proc/cpuinfo.
    export QEMU_CPU=${QEMU_CPU:-neoverse-n1} NUMBA_CPU_NAME=${NUMBA_CPU_NAME:-neoverse-n1}
    export NUMBA_CPU_FEATURES=${NUMBA_CPU_FEATURES:-}

    python -c 'import platform, sys, numba
from numba.core.registry import cpu_target
triple, processor, _ = cpu_target.target_context.codegen().magic_tuple()
print(f"On {platform.machine()}, Numba {numba.__version__} compiles for {triple}, {processor}")
sys.exit(platform.machine() != "aarch64" or not triple.startswith("aarch64"))' ||
        die "Python and Numba do not run on aarch64; remove $arm to set them up afresh"
}

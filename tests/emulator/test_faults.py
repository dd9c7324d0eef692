"""Each kind of wrong kernel or launch raises, and leaves the emulator usable."""

import numpy as np
import pytest

from tests.emulator.build import CompileError
from tests.emulator.core import DeviceFault
from tests.emulator.memory import raw_bytes

PRELUDE = """
    struct alignas(16) Words { int at[4]; };
    __shared__ int cells[64];
    __global__ void kernel(int* x, int zero) {
        int me = threadIdx.x;
"""
WRONG_KERNELS = [
    ("x[me + 1] = 0;", "out of bounds: write of 4 bytes at offset 256 of an allocation of 256"),
    ("x[me] = x[me - 1];", "out of bounds: read of 4 bytes at offset -4"),
    ("atomicAdd(x + 64, 1);", "out of bounds: atomic"),
    ("memset(x, 0, 257 + zero);", "out of bounds: write of 257 bytes"),
    ("x[me] = cells[me + 1];", "out of bounds: index 64"),
    ("x[me] = x[1ll << 40];", "illegal address: read"),
    ("*(int*)(long)zero = 1;", "illegal address: write of 4 bytes at 0x0"),
    ("*(int4*)x = *(int4*)(x + 2);", "misaligned address: .* no multiple of 16"),
    ("*(Words*)(x + 1 + zero) = Words{};", "misaligned address: .* no multiple of 16"),
    ("x[me] = *(short*)((char*)x + 1);", "misaligned address: .* no multiple of 2"),
    ("x[me] = 1 / zero;", "division by zero"),
    ("__trap();", "trap"),
    ("if (me) __syncthreads();", "divergent barrier: only 63 of 64"),
    ("if (me < 32) __syncthreads();\nelse __syncthreads();", "divergent barrier: .* lines . and ."),
    ("__syncwarp(0xffff);", "bad warp mask 0x0000ffff: it leaves out the caller"),
    ("__syncwarp(me % 32 ? ~0u : 3);", "bad warp mask"),
    ("if (me % 2) __syncwarp(); __syncthreads();", "bad warp mask 0xffffffff: not all"),
    ("x[me] = me % 2 ? __ballot_sync(~0u, 1) : __shfl_sync(~0u, 1, 0);", "bad warp mask"),
    ("if (me < 9) x[me] = __shfl_down_sync(~0u, me, 1);", "lane 8 reads lane 9"),
    ("x[me] = __shfl_sync(~0u, me, 0, 12);", "shuffle width 12"),
    ("cells[me] = me; x[me] = cells[me ^ 32];", "race in shared memory"),
    ("cells[me] = me; __syncwarp(); x[me] = cells[me ^ 32];", "race in shared memory"),
    ("cells[me] = me; __ballot_sync(~0u, 1); x[me] = cells[me ^ 1];", "race in shared memory"),
    ("cells[me] = 1; __syncwarp(3u << (me & 30)); x[me] = cells[me ^ 2];", "race in shared"),
    ("x[me] = cells[0]; __syncwarp(); if (me == 0) cells[0] = 1;", "race in shared memory"),
    ("if (me % 32 == 0) cells[zero] = me; __syncthreads(); x[me] = cells[0];", "write .* write"),
    ("if (me) atomicAdd(cells, 1); else x[0] = cells[0];", "race in shared memory.*atomic"),
    ("x[me] = 1; __syncthreads(); x[me] = x[me ^ 32];", "race in global memory"),
]


@pytest.mark.parametrize(("body", "message"), WRONG_KERNELS)
def test_a_wrong_kernel_faults(gpu, body, message):
    x = gpu.zeros(64)
    kernel = gpu.runtime.kernel(f"{PRELUDE}{body}}}", "kernel")
    for _ in range(4):  # whatever the order of the threads
        kernel((1,), (64,), [np.uint64(x.address), np.int32(0)])
        with pytest.raises(DeviceFault, match=message):
            gpu.runtime.synchronize()
    gpu.launch("int* x", "__syncthreads(); x[threadIdx.x] = 5;", x, block=(64,))
    assert (gpu.get(x) == 5).all()


def test_a_fault_names_its_place_and_stops_later_work(gpu):
    x = gpu.zeros(8)
    body = "\nif (blockIdx.x == 2 && threadIdx.x == 7)\n  x[8] = 1;\n"
    gpu.launch("int* x", body, x, grid=(3,))
    gpu.runtime.fill(x.address, 1, x.nbytes)
    event = gpu.runtime.record()
    assert not event.done
    with pytest.raises(DeviceFault, match=r"block \(2, 0, 0\), thread 7.*\n  line 4: x\[8\] = 1;"):
        assert event.done
    assert not gpu.get(x).any()


def test_a_missing_barrier_over_global_memory_gives_wrong_values(gpu):
    def reverse(barrier):
        scratch, out = gpu.zeros(64), gpu.zeros(64)
        body = f"int me = threadIdx.x; a[me] = me; {barrier} out[me] = a[63 - me];"
        gpu.launch("int* a, int* out", body, scratch, out, block=(64,))
        return gpu.get(out).tolist()

    assert reverse("__syncthreads();") == list(range(63, -1, -1)) != reverse("")


def test_a_kernel_takes_only_live_memory_of_its_gpu(gpu, other_gpu):
    host, foreign = np.zeros(4), other_gpu.zeros(4)
    freed, _ = gpu.runtime.allocate(16)
    del _
    for address, at_launch, inside_a_struct in [
        (host.ctypes.data, "pageable host memory", "not device memory"),
        (foreign.address, "memory of GPU 1", "GPU 1's memory"),
        (freed, "freed memory", "freed memory"),
    ]:
        with pytest.raises(DeviceFault, match=at_launch):
            gpu.launch("int* x", "*x = 1;", np.uint64(address))
        gpu.launch("S s", "*s.x = 1;", np.array([address], "u8"), before="struct S { int* x; };")
        with pytest.raises(DeviceFault, match=inside_a_struct):
            gpu.runtime.synchronize()


def test_guards_are_checked_after_a_launch(gpu):
    x = gpu.zeros(3)
    for offset, side in (12, "after"), (-1, "before"):
        raw_bytes(x.address + offset, 1)[:] = 0  # as a message that is too long would
        gpu.launch("", "")
        with pytest.raises(DeviceFault, match=f"guard {side} an allocation of 12 bytes"):
            gpu.runtime.synchronize()


GOOD_ARGUMENTS = [np.uint64(0), np.int32(1), np.float32(1), np.zeros(1, "i4,i4")]


@pytest.mark.parametrize(
    ("index", "argument"),
    [
        (0, False),
        (0, np.int64(0)),
        (0, np.zeros(1, np.uint64)),
        (1, 1),
        (1, True),
        (1, np.int64(1)),
        (1, np.float32(1)),
        (2, 1.0),
        (2, np.float64(1)),
        (2, np.int32(1)),
        (3, np.zeros(1, "i4,i8")),
        (3, np.zeros(2, "i4")),
    ],
)
def test_an_argument_must_have_its_type(gpu, index, argument):
    def launch(*arguments):
        gpu.launch("int*, int, float, S", "", *arguments, before="struct S { int a, b; };")

    launch(*GOOD_ARGUMENTS)
    with pytest.raises(DeviceFault, match=f"argument {index} is .* but must be"):
        launch(*GOOD_ARGUMENTS[:index], argument, *GOOD_ARGUMENTS[index + 1 :])
    with pytest.raises(DeviceFault, match=f"takes 4 arguments, not {index}"):
        launch(*GOOD_ARGUMENTS[:index])


@pytest.mark.parametrize(
    ("grid", "block"),
    [
        ((0,), (1,)),
        ((1,), (0,)),
        ((-1,), (1,)),
        ((), (1,)),
        (1, (1,)),
        ((1.0,), (1,)),
        ((1, 1, 1, 1), (1,)),
        ((2**31,), (1,)),
        ((1, 65536), (1,)),
        ((1,), (1025,)),
        ((1,), (32, 33)),
        ((1,), (1, 1, 65)),
    ],
)
def test_illegal_launch_sizes(gpu, grid, block):
    with pytest.raises(DeviceFault, match="illegal launch"):
        gpu.launch("", "", grid=grid, block=block)


def test_limits_belong_to_the_kernel_and_not_to_its_file(gpu):
    source = """
        __global__ void __launch_bounds__(32) neighbour(int* x) {
            __shared__ int cells[12000];
            *x = cells[*x];
        }
        template <int N, int CELLS> __global__ void __launch_bounds__(3 * N) kernel(int* x) {
            __shared__ int cells[CELLS];
            if (x) *x = cells[*x];
        }"""
    kernel = gpu.runtime.kernel(source, "kernel<32, 12288>")
    kernel((1,), (96,), [np.uint64(0)])
    gpu.runtime.synchronize()
    with pytest.raises(DeviceFault, match="over 96 threads"):
        kernel((1,), (97,), [np.uint64(0)])
    with pytest.raises(CompileError, match="shared memory, over 48 KiB"):
        gpu.runtime.kernel(source, "kernel<32, 12400>")


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("#include <stdint.h>", "stdint.h"),
        ("__global__ void other() {}", "kernel"),
        ("__global__ void kernel(long long* x) { atomicAdd(x, 1ll); }", "atomicAdd"),
        ("struct S { char a[4097]; }; __global__ void kernel(S) {}", "bytes of parameters"),
    ],
)
def test_what_nvrtc_would_refuse_does_not_compile(gpu, source, message):
    with pytest.raises(CompileError, match=message):
        gpu.runtime.kernel(source, "kernel")

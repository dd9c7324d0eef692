"""FP8 against its plain reference, bit for bit, and on blocks with known answers."""

import re
import subprocess

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from ml_dtypes import bfloat16, finfo, float8_e4m3fn

import moempi
from moempi.devices.cpu import _scatter, _threads
from moempi.devices.cuda import _launch
from tests.backends import Cpu, missing
from tests.emulator.build import compiler
from tests.ops import fp8_reference
from tests.reference import SUMMABLE, assert_same
from tests.samples import LAYOUTS, laid_out

CODES = np.arange(256, dtype=np.uint8)
VALUES = CODES[:127].view(float8_e4m3fn).astype(np.float32)

each_dtype = pytest.mark.parametrize("dtype", SUMMABLE, ids=str)
each_scale = pytest.mark.parametrize("ue8m0", [False, True], ids=["float32", "ue8m0"])


def rows(shape, dtype=np.float32, seed=0):
    """Values whose size changes by orders of magnitude along a row."""
    rng = np.random.default_rng(seed)
    sizes = 10 ** rng.uniform(-6, 3, (*shape[:-1], shape[-1] // 50 + 1)).repeat(50, -1)
    return (rng.standard_normal(shape) * sizes[..., : shape[-1]]).astype(dtype)


def quantize(backend, x, ue8m0=False):
    """The codes and scales, once they are shown to be the reference's."""
    before, there = x.copy(), backend.put(x)
    result = moempi.quantize_fp8(there, ue8m0=ue8m0)
    assert_same(backend.get(there), before)
    q, scale = backend.get(result.q), backend.get(result.scale)
    assert q.dtype == (float8_e4m3fn if backend.name == "cpu" else np.uint8)
    codes, wanted_scale = fp8_reference.quantize_fp8(x, ue8m0)
    assert_same(q.view(np.uint8), codes)
    assert_same(scale, wanted_scale)
    return codes, scale


def dequantize(backend, codes, scale, dtype):
    out = backend.get(moempi.dequantize_fp8(backend.put(codes), backend.put(scale), dtype))
    assert_same(out, fp8_reference.dequantize_fp8(codes, scale, dtype))
    return out


def beside(largest, values):
    """Blocks of ``values`` that each also hold ``largest``."""
    values = np.resize(values, (-(-len(values) // 127), 127))
    return np.insert(values, 5, largest, axis=1)


@each_scale
@each_dtype
@pytest.mark.parametrize("width", [1, 7, 128, 130, 388, 512, 513, 1160])
def test_every_dtype_and_width(backend, width, dtype, ue8m0):
    x = rows((5, width), dtype)
    codes, scale = quantize(backend, x, ue8m0)
    error = np.abs(dequantize(backend, codes, scale, dtype).astype(float) - x.astype(float))
    assert (error.max(1) <= np.maximum(np.abs(x.astype(float)).max(1), 1e-4) / 15).all()


@each_scale
@pytest.mark.parametrize("dtype", [np.float16, bfloat16])
def test_every_16_bit_value(backend, dtype, ue8m0):
    every = np.arange(2**16, dtype=np.uint16).view(dtype)
    quantize(backend, every.reshape(-1, 1024), ue8m0)
    with np.errstate(invalid="ignore"):
        for largest in 448, 3, 60_000:
            quantize(backend, beside(largest, every[np.abs(every) <= dtype(largest)]), ue8m0)


@pytest.mark.long
@each_scale
@pytest.mark.parametrize("dtype", [np.float16, bfloat16])
def test_every_16_bit_value_as_the_largest(backend, dtype, ue8m0):
    quantize(backend, np.arange(2**16, dtype=np.uint16).view(dtype).reshape(-1, 1), ue8m0)


@each_scale
@pytest.mark.parametrize("largest", [448, 1, 0.37, 1e-4, 3e38])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_every_rounding_boundary(backend, dtype, largest, ue8m0):
    scale = np.float32(largest) / np.float32(448)
    scale = np.float32(2 ** np.ceil(np.log2(scale))) if ue8m0 else scale
    points = np.concatenate([VALUES[1:], (VALUES[:-1] + VALUES[1:]) / 2])
    points = points[points <= largest / scale] * scale
    near = (points.view(np.int32)[:, None] + np.arange(-3, 4, dtype=np.int32)).view(np.float32)
    # A float64 just off a tie is a tie once it is a float32.
    near = (near[near <= np.float32(largest)].astype(float) * (1 + 2**-40)).astype(dtype)
    codes, _ = quantize(backend, beside(largest, np.concatenate([near, -near])), ue8m0)
    assert len(np.unique(codes)) >= 238


def test_near_ties_under_any_scale(backend):
    """The GPU multiplies by a reciprocal, which shows here if it is not corrected."""
    rng = np.random.default_rng(0)
    largest = rng.integers(*np.float32([1e-4, np.inf]).view(np.int32), (1500, 1), np.int32)
    largest = largest.view(np.float32)
    ties = rng.choice((VALUES[:-1] + VALUES[1:]) / 2, (1500, 25)) * (largest / np.float32(448))
    near = ties.view(np.int32)[..., None] + np.arange(-2, 3, dtype=np.int32)
    x = np.hstack([near.reshape(1500, -1).view(np.float32), largest, largest * 0, largest * 1e-38])
    quantize(backend, x * rng.choice(np.float32([-1, 1]), x.shape))


# A tie between float8 values is an odd number below 32 times a power of two, and within the range
# of the scales, powers of two change no rounding.
EVERY_NEAR_TIE = """
int main() {
  const unsigned exponents[] = {127 - 23, 127 + 119};
  for (unsigned exponent : exponents) {
    for (unsigned fraction = 0; fraction < 1 << 23; ++fraction) {
      const Divisor divisor(__builtin_bit_cast(float, exponent << 23 | fraction));
      const float unit = divisor.scale * (exponent < 127 ? 0x1p-10f : 8);
      int wrong = 0;
      for (int i = 0; i < 16 * 8; ++i) {
        const int tie = __builtin_bit_cast(int, (i / 8 * 2 + 1) * unit);
        const float x = __builtin_bit_cast(float, tie + i % 8 - 4);
        wrong |= divisor.divide(x) != x / divisor.scale;
      }
      if (wrong) return 1;
    }
  }
}
"""


@pytest.mark.long
def test_the_gpus_division_is_exact_near_every_tie_under_every_scale(tmp_path):
    if not compiler():
        missing("g++ is not installed")
    divisor = re.search(r"(?ms)^struct Divisor .*?^};", _launch.translation_unit("fp8.cu"))[0]
    words = ["-D__device__=", "-D__forceinline__=", "-D__frcp_rn=1/", "-D__fmaf_rn=__builtin_fmaf"]
    words += ["-O3", "-march=native", "-ffp-contract=off", "-xc++", "-", "-o", tmp_path / "check"]
    subprocess.run([compiler(), *words], input=divisor + EVERY_NEAR_TIE, text=True, check=True)
    assert subprocess.run([tmp_path / "check"], check=False).returncode == 0


def test_ue8m0_rounds_up_and_packs_from_the_lowest_byte(backend):
    largest = np.float32([448, np.nextafter(np.float32(448), np.float32(449)), 224, 0, 225])
    _, scale = quantize(backend, largest.repeat(128)[None, :513], ue8m0=True)
    assert scale.view(np.uint8).tolist() == [[127, 128, 126, 105, 127, 0, 0, 0]]


@each_scale
@each_dtype
def test_a_block_of_zeros_keeps_its_signs(backend, dtype, ue8m0):
    x = np.array([[0.0, -0.0] * 70], dtype)
    codes, scale = quantize(backend, x, ue8m0)
    assert ue8m0 or (scale == np.float32(1e-4) / np.float32(448)).all()
    assert_same(dequantize(backend, codes, scale, dtype), x)


@each_scale
@pytest.mark.parametrize(
    ("dtype", "bad"),
    [(dtype, bad) for dtype in SUMMABLE for bad in (np.nan, -np.nan, np.inf, -np.inf)]
    + [(np.float64, 3.5e38), (np.float64, -1e300)],
    ids=str,
)
def test_one_bad_value_spoils_its_block_and_no_other(backend, dtype, bad, ue8m0):
    columns = np.arange(0, 300, 13)
    x = rows((len(columns), 300), dtype)
    x[np.arange(len(columns)), columns] = bad
    spoiled = np.arange(300) // 128 == columns[:, None] // 128
    codes, scale = quantize(backend, x, ue8m0)
    assert ((codes == 0x7F) == spoiled).all()
    nan_scales = scale.view(np.uint8)[:, :3] == 255 if ue8m0 else np.isnan(scale)
    assert (nan_scales == spoiled[:, ::128]).all()
    assert (np.isfinite(dequantize(backend, codes, scale, np.float32)) != spoiled).all()


@each_dtype
def test_the_largest_and_smallest_numbers(backend, dtype):
    largest = min(float(finfo(dtype).max), float(finfo(np.float32).max))
    x = np.array([[largest, -largest, 1], [finfo(dtype).smallest_subnormal, 0, 0]], dtype)
    assert_same(dequantize(backend, *quantize(backend, x), dtype)[0, :2], x[0, :2])
    # Under a power of two it rounds up, out of every dtype's range but float64's.
    overflows = np.isinf(dequantize(backend, *quantize(backend, x, ue8m0=True), dtype))
    assert overflows[0, :2].all() == (dtype != np.float64)


@each_dtype
def test_every_code_under_every_scale(backend, dtype):
    codes = np.tile(CODES, (128, 1))
    words = np.pad(CODES.reshape(128, 2), [(0, 0), (0, 2)], constant_values=0xAB).view(np.int32)
    dequantize(backend, codes, words, dtype)
    scale = np.random.default_rng(0).integers(0, 2**32, (128, 2), np.uint32).view(np.float32)
    scale[:4] = [[0, -0.0], [np.inf, np.nan], [1e-45, 1], [-1, 1 / 3]]
    dequantize(backend, codes, scale, dtype)


@given(
    height=st.integers(0, 4),
    width=st.integers(0, 1100),
    dtype=st.sampled_from(SUMMABLE),
    ue8m0=st.booleans(),
)
def test_any_shape(backend, height, width, dtype, ue8m0):
    dequantize(backend, *quantize(backend, rows((height, width), dtype, width), ue8m0), dtype)


@each_scale
@pytest.mark.parametrize("shape", [(1, 9001), (7, 1312), (50, 3)], ids=str)
def test_the_work_may_be_shared_out_in_any_way(backend, monkeypatch, shape, ue8m0):
    monkeypatch.setattr(_scatter, "STREAM_BYTES", 1)
    monkeypatch.setattr(_threads, "BYTES_PER_THREAD", 1)
    monkeypatch.setattr(_threads, "thread_count", lambda: 4)
    with _launch.tuned(max_blocks=2):
        dequantize(backend, *quantize(backend, rows(shape), ue8m0), np.float32)


@each_dtype
def test_a_result_that_bypasses_the_cache(backend, monkeypatch, dtype):
    monkeypatch.setattr(_scatter, "STREAM_BYTES", 1)
    dequantize(backend, *quantize(backend, rows((64, 1056), dtype)), dtype)


@pytest.mark.long
@pytest.mark.parametrize(
    "backend", ["cpu", pytest.param("gpu", marks=pytest.mark.gpu)], indirect=True
)
def test_more_than_2_to_the_31_elements(backend):
    codes = np.zeros((2**18 + 1, 2**13), np.uint8)
    codes[-1] = np.resize(CODES[:127], 2**13)
    ones = backend.put(np.ones((len(codes), 64), np.float32))
    q, scale = moempi.quantize_fp8(moempi.dequantize_fp8(backend.put(codes), ones, np.float16))
    assert_same(backend.get(q[-2:]).view(np.uint8), codes[-2:])
    assert (backend.get(scale[-1]) == 1).all()


@each_scale
@pytest.mark.parametrize("shape", [(130,), (2, 3, 130), (0, 130), (3, 0), (2, 0, 5)], ids=str)
def test_leading_axes_and_empty_rows(backend, shape, ue8m0):
    x = rows(shape)
    codes, scale = fp8_reference.quantize_fp8(x.reshape(int(np.prod(shape[:-1])), shape[-1]), ue8m0)
    got = moempi.quantize_fp8(backend.put(x), ue8m0=ue8m0)
    assert_same(backend.get(got.q).view(np.uint8), codes.reshape(shape))
    assert_same(backend.get(got.scale), scale.reshape((*shape[:-1], scale.shape[1])))
    wanted = fp8_reference.dequantize_fp8(codes, scale, np.float16).reshape(shape)
    assert_same(backend.get(moempi.dequantize_fp8(*got, np.float16)), wanted)


@each_scale
@each_dtype
@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layout(backend, layout, dtype, ue8m0):
    codes, scale = quantize(backend, laid_out(rows((3, 528), dtype), layout), ue8m0)
    dequantize(backend, laid_out(codes, layout), laid_out(scale, layout), dtype)


@each_dtype
@pytest.mark.parametrize("shift", [2, 4, 8])
def test_every_alignment(backend, shift, dtype):
    codes, scale = quantize(backend, rows((shift + 288,), dtype)[shift:].reshape(2, -1))
    dequantize(backend, np.append(CODES[:shift], codes)[shift:].reshape(2, -1), scale, dtype)


@each_scale
@each_dtype
def test_numpys_other_byte_order_and_odd_addresses(dtype, ue8m0):
    x = rows((3, 528), dtype)
    codes, scale = quantize(Cpu(), laid_out(x, "odd address"), ue8m0)
    out = dequantize(Cpu(), codes, laid_out(scale, "odd address"), dtype)
    got = moempi.quantize_fp8(x.byteswap().view(dtype.newbyteorder()), ue8m0=ue8m0)
    assert_same(got.q.view(np.uint8), codes)
    assert_same(got.scale, scale)
    assert_same(moempi.dequantize_fp8(got.q, scale.astype(scale.dtype.newbyteorder()), dtype), out)


@each_scale
def test_rows_and_scales_go_through_moe_permute(backend, ue8m0):
    x, ids = rows((3, 600)), np.array([[1], [0], [1]])
    q, scale = moempi.quantize_fp8(backend.put(x), ue8m0=ue8m0)
    routing = (backend.put(ids), backend.put(np.ones((3, 1), np.float32)), 2)
    moved = moempi.moe_permute(q, scale, *routing, padding_alignment=2, using_ue8m0_scale=ue8m0)
    wanted = fp8_reference.dequantize_fp8(*fp8_reference.quantize_fp8(x, ue8m0), np.float32)
    got = backend.get(moempi.dequantize_fp8(moved.tokens, moved.scale, np.float32))
    assert_same(got, np.insert(wanted[[1, 0, 2]], 1, 0, axis=0))


@each_dtype
def test_every_spelling_of_a_dtype(backend, dtype):
    try:
        import torch
    except ImportError:
        missing("torch's dtypes need torch")
    quantized = moempi.quantize_fp8(backend.put(rows((1, 4))))
    for spelling in dtype, dtype.type, dtype.name, getattr(torch, dtype.name):
        assert backend.get(moempi.dequantize_fp8(*quantized, spelling)).dtype == dtype
    with pytest.raises(TypeError, match=r"dtype is torch\.int8"):
        moempi.dequantize_fp8(*quantized, torch.int8)


def test_only_numpy_has_another_byte_order(backend):
    swapped = np.dtype(np.float32).newbyteorder()
    quantized = moempi.quantize_fp8(backend.put(np.float32([448, -2])))
    if backend.name == "cpu":
        out = moempi.dequantize_fp8(*quantized, swapped)
        assert (out.dtype, out.tolist()) == (swapped, [448, -2])
    else:
        with pytest.raises(TypeError, match="byte order"):
            moempi.dequantize_fp8(*quantized, swapped)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"x": [1.0]}, TypeError, "x is of type list"),
        ({"x": np.zeros(4, np.int32)}, TypeError, "x has dtype int32"),
        ({"x": np.zeros(())}, ValueError, r"x has shape \(\)"),
        ({"x": np.zeros((2**31, 0))}, ValueError, "rows in x are above the limit"),
        ({"x": np.zeros(4), "ue8m0": "yes"}, TypeError, "ue8m0 is 'yes'"),
        ({"q": np.zeros((2, 130), np.int8)}, TypeError, "q has dtype int8"),
        ({"q": np.zeros((), np.uint8)}, ValueError, r"q has shape \(\)"),
        ({"scale": None}, TypeError, "scale is None"),
        ({"scale": 1.0}, TypeError, "scale is of type float"),
        ({"scale": np.ones((2, 2))}, TypeError, "scale has dtype float64"),
        ({"scale": np.ones((2, 2), np.uint8)}, TypeError, "scale has dtype uint8"),
        ({"scale": np.ones((2, 1), np.float32)}, ValueError, r"each 128 columns.*\(2, 2\)"),
        ({"scale": np.ones((2, 2), np.int32)}, ValueError, r"each 512 columns.*\(2, 1\)"),
        ({"scale": np.ones((3, 2), np.float32)}, ValueError, r"scale has shape \(3, 2\)"),
        ({"dtype": None}, TypeError, "dtype is None"),
        ({"dtype": np.int32}, TypeError, "dtype is .*int32.*; pass float16"),
        ({"dtype": float8_e4m3fn}, TypeError, "dtype is .*float8"),
        ({"dtype": "bf16"}, TypeError, "dtype is 'bf16'"),
    ],
)
def test_bad_input(backend, change, error, message):
    good = {"q": np.zeros((2, 130), np.uint8), "scale": np.ones((2, 2), np.float32), "dtype": "f4"}
    arguments = dict(change) if "x" in change else good | change
    function = moempi.quantize_fp8 if "x" in change else moempi.dequantize_fp8
    for name, value in arguments.items():
        if isinstance(value, np.ndarray):
            arguments[name] = backend.put(value)
    with pytest.raises(error, match=message):
        function(**arguments)

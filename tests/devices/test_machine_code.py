"""The kernels that move the most bytes keep their wide accesses and stay in registers."""

import json

import pytest

from moempi.devices.cuda._launch import Variant
from scripts import kernel_report
from tests.backends import missing
from tests.devices.test_cuda_compiled import VARIANTS, why_no_nvrtc

LOAD, STORE = "global load 128", "global store 128"

# What one loop of each kernel must hold at least.
WIDE = {
    "scatter_rows": {LOAD: 4, STORE: 4},
    "gather_rows": {LOAD: 4, STORE: 4},
    "reduce_rows": {LOAD: 8, STORE: 2},
    "reduce_twice": {LOAD: 12, STORE: 2},
    "scatter_gradient": {LOAD: 8, STORE: 4},
    "quantize_fp8": {LOAD: 2},
    "dequantize_fp8": {STORE: 2},
    "topk_gate": {LOAD: 1, "shared store 128": 1, "shared load": 1},
}

# A loop in a loop, and a rare path that jumps back but is no loop.
LISTING = """
    /*0000*/      @P0 BRA 0x80 ;
    /*0010*/          LDS.U16 R0, [R1] ;
    /*0020*/     @!P1 LDG.E.128.CONSTANT R4, desc[UR4][R2.64] ;
    /*0030*/      @P2 BRA 0x20 ;
    /*0040*/          ST.E.64 [R2.64], R4 ;
    /*0050*/          BRA.U UP0, 0x10 ;
    /*0060*/          STL [R1], R0 ;
    /*0070*/          EXIT ;
    /*0080*/          BRA 0x60 ;
    /*0090*/          BRA 0x90;
    /*00a0*/          NOP;
"""


def tuned_variants():
    for variant in VARIANTS:
        stem, _, format = variant.name.partition("<")
        if stem in WIDE:
            marks = () if format in ("", "BFloat16>") else pytest.mark.long
            yield pytest.param(variant, WIDE[stem], id=variant.name, marks=marks)


@pytest.fixture
def _tools():
    if reason := why_no_nvrtc() or kernel_report.why_no_tools():
        missing(reason)


def holds(loop, wanted):
    return all(
        sum(count for name, count in loop.accesses.items() if name.startswith(kind)) >= least
        for kind, least in wanted.items()
    )


@pytest.mark.usefixtures("_tools")
@pytest.mark.parametrize("arch", [80, 90, 100])
@pytest.mark.parametrize(("variant", "wanted"), list(tuned_variants()))
def test_moves_128_bits_at_a_time_and_does_not_spill(variant, wanted, arch):
    report = kernel_report.measure(variant, arch)
    assert report.local_bytes == 0
    assert not [kind for kind in report.accesses if kind.startswith(("local", "generic"))]
    assert any(holds(loop, wanted) for loop in report.loops)


def test_reads_loops_and_accesses_from_a_listing():
    code = kernel_report.parse(LISTING)
    inside = {"generic store 64": 1, LOAD: 1, "shared load 16": 1}
    assert kernel_report.count_accesses(code) == inside | {"local store 32": 1}
    assert kernel_report.find_loops(code) == [
        kernel_report.Loop(0x10, depth=0, instructions=5, innermost=False, accesses=inside),
        kernel_report.Loop(0x20, depth=1, instructions=2, innermost=True, accesses={LOAD: 1}),
    ]


@pytest.mark.usefixtures("_tools")
def test_notices_local_memory(monkeypatch):
    source = "__global__ void f(int* x) { int a[99] = {}; a[x[0]] = x[1]; x[2] = a[x[3]]; }"
    monkeypatch.setattr(kernel_report, "source_at", lambda commit, file: source)
    report = kernel_report.measure(Variant("f.cu", "f"), 90)
    assert report.local_bytes >= 4 * 99
    assert "local load 32" in report.accesses


@pytest.mark.usefixtures("_tools")
def test_the_command_compares_commits(capsys):
    if not (kernel_report.ROOT / ".git").exists():
        pytest.skip("this is no git checkout")
    kernel_report.main(["--json", "--commit=HEAD", "--commit=.", "gather_rows"])
    reports = json.loads(capsys.readouterr().out)
    assert [report["commit"] for report in reports] == ["HEAD", "."]
    assert all(report["registers"] and report["accesses"][LOAD] for report in reports)


@pytest.mark.parametrize(
    ("word", "message"), [("gather", "no kernel is called"), ("--commit=none", "no commit none")]
)
def test_the_command_refuses_unknown_names(capsys, word, message):
    with pytest.raises(SystemExit):
        kernel_report.main([word])
    assert message in capsys.readouterr().err

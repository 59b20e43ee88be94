"""No kernel has a known fault of the compiler. `scripts/test-oldest` runs this on the oldest Triton too."""

import pytest

from tests.triton_backend.calls import COATTENTION, MAX, Call

CALLS = [
    *(Call("trilinear_similarity", 200, "bfloat16", short=short) for short in (30, 50)),
    *(Call("bi_attention", 200, "bfloat16", mode, short=short) for mode in (MAX, COATTENTION) for short in (30, 50)),
    *(Call(op, 80, "bfloat16") for op in ("gated_gru", "recurrent", "episodic_memory")),
]


@pytest.fixture
def machine_code():
    from tests.triton_backend import machine_code

    return machine_code


@pytest.mark.parametrize("call", CALLS, ids=str)
def test_nothing_overwrites_the_operands_of_a_wgmma(fake_gpu, machine_code, call):
    with fake_gpu(90) as launches:
        call.train()
    assert launches
    for launch in (launch for launch in launches if "wgmma" in launch.ptx):
        assembly = machine_code.disassemble(launch.compiled.asm["cubin"])
        assert machine_code.overwritten_operands(assembly) == [], launch.name


@pytest.mark.parametrize("call", CALLS, ids=str)
def test_no_two_products_share_an_accumulator_on_sm_100(fake_gpu, machine_code, call):
    with fake_gpu(100) as launches:
        call.train()
    assert launches
    for launch in launches:
        assert machine_code.shared_accumulators(launch.compiled.asm["ttgir"]) == [], launch.name


LOOP = """
.L_x_0:
    /*0010*/ PRMT R9, R2, 0x5410, R3 ;
    /*0020*/ HGMMA.64x16x16.F32.BF16 R24, R8, gdesc[UR4], R24, gsb0 ;
    /*0030*/ WARPGROUP.DEPBAR.LE gsb0, {} ;
    /*0040*/ @P0 BRA `(.L_x_0) ;
    /*0050*/ WARPGROUP.DEPBAR.LE gsb0, 0x0 ;
    /*0060*/ FADD R31, R24, R25 ;
    /*0070*/ EXIT ;
"""


def test_the_checks_find_planted_faults(machine_code):
    assert machine_code.overwritten_operands(LOOP.format("0x1")) == ["PRMT R9, R2, 0x5410, R3"]
    assert machine_code.overwritten_operands(LOOP.format("0x0")) == []
    chained = "ttng.tc_gen5_mma %a, %b, %sum[%t], %x\nttng.tc_gen5_mma %c, %d, %sum[%u], %y"
    assert machine_code.shared_accumulators(chained) == ["%sum"]

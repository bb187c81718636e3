"""Small modules in the compiler's syntax, priced by hand. On v5e, 1.5e6 cycles and 90 MB each take 1 ms."""

import pytest

from tpu_tune.planning.pricing import price
from tpu_tune.sharding.hardware import parse_slice

SHARD = "%shard = s8[11250000]{0} parameter(0)"
WHOLE = "%whole = s8[90000000]{0} parameter(1)"
ALL = "replica_groups=[1,8]<=[8]"
RING = 7 / 8  # Milliseconds to gather 90 MB on 8 devices.


def work(name, milliseconds, calls="nothing"):
    cycles = f'backend_config={{"window_config":{{"estimated_cycles":"{int(milliseconds * 1.5e6)}"}}}}'
    return f"%{name} = f32[8]{{0}} fusion(%shard), kind=kOutput, calls=%{calls}, {cycles}"


def priced(*entry, **computations):
    parts = {f"%{name}": lines for name, lines in computations.items()} | {"ENTRY %main": entry}
    text = "".join(
        f"{name} (a: f32[]) -> f32[] {{\n"
        + "".join(f"  {line}\n" for line in (SHARD, WHOLE, *lines))
        + "}\n\n"
        for name, lines in parts.items()
    )
    cost = price(text, parse_slice("v5e-8"))
    return pytest.approx((1e3 * (cost.compute + cost.kernels), 1e3 * cost.waiting), abs=0.01)


def until(trips):
    return [f"%n = s32[] constant({trips})", "ROOT %go = pred[] compare(%shard, %n), direction=LT"]


def test_a_loops_body_counts_once_for_each_trip():
    def loop(name):
        return f"%{name}_loop = (s32[]) while(%shard), condition=%{name}_test, body=%{name}"

    bodies = {"outer": [work("a", 1), loop("inner")], "inner": [work("b", 2)]}
    assert priced(work("c", 5), loop("outer"), **bodies, outer_test=until(3), inner_test=until(4)) == (32, 0)
    with pytest.raises(ValueError, match="no constant bound"):
        priced(loop("outer"), outer=[], outer_test=[])


@pytest.mark.parametrize(
    ("collective", "milliseconds"),
    [
        (f"all-gather(%shard), {ALL}", RING),
        (f"reduce-scatter(%whole), {ALL}", RING),
        (f"all-reduce(%whole), {ALL}", 2 * RING),
        ("all-reduce(%whole), replica_groups={{0,1,2,3},{4,5,6,7}}", 2 * 3 / 4),
        ("all-reduce(%whole), replica_groups=mesh['x'=2,'y'=4] {'x'}", 2 * 1 / 2 * 2),
        ("collective-permute(%whole), source_target_pairs={{0,1},{1,2},{2,0}}", 2),
    ],
)
def test_a_blocking_collective_is_waited_for(collective, milliseconds):
    assert priced(f"%c = s8[1]{{0}} {collective}", work("a", 1)) == (1, milliseconds)


@pytest.mark.parametrize(("between", "waiting"), [(0.5, RING - 0.5), (3, 0)])
def test_an_early_start_hides_only_as_much_as_runs_before_the_end(between, waiting):
    start, done = f"%s = s8[1]{{0}} all-gather-start(%shard), {ALL}", "%d = s8[1]{0} all-gather-done(%s)"
    assert priced(start, work("a", between), done) == (between, waiting)


def test_two_transfers_share_the_links():
    starts = [f"%s{n} = s8[1]{{0}} all-gather-start(%shard), {ALL}" for n in (1, 2)]
    assert priced(*starts, work("a", 1), "%d = s8[1]{0} all-gather-done(%s2)") == (1, 2 * RING - 1)


def test_a_chain_is_sent_once_and_hidden_only_by_its_own_fusions():
    chain = [f'%g = s8[1]{{0}} all-gather(%shard), {ALL}, frontend_attributes={{chain_id="7"}}']
    steps = (work("a", 0.2, "chain"), work("other", 5), work("b", 0.3, "chain"))
    ends = [work(f"async-collective-{end}", 0, "chain") for end in ("start", "done")]
    assert priced(ends[0], *steps, ends[1], chain=chain) == (5.5, RING - 0.5)


def test_splash_is_priced_by_its_causal_blocks_and_an_unknown_kernel_is_refused():
    operands = ["%grid = s16[1,4,4]{2,1,0} parameter(2)", "%q = bf16[16,2048,256]{2,1,0} parameter(3)"]
    call = '= f32[1]{0} custom-call(%grid, %q), custom_call_target="tpu_custom_call"'
    operations = 16 * (1 + 2 + 3 + 4) * 2 * (2 * 512 * 512 * 256)
    assert priced(*operands, f"%splash_mha_fwd.1 {call}") == (1e3 * operations / (197e12 / 2), 0)
    with pytest.raises(ValueError, match="no price for the Pallas kernel mystery"):
        priced(*operands, f"%mystery {call}")


def test_a_fusion_whose_cycles_are_unknown_is_priced_by_its_matmul():
    sizes = ["%a = bf16[8192,4096]{1,0} parameter(2)", "%b = bf16[4096,2048]{1,0} parameter(3)"]
    inner = [*sizes, "ROOT %c = bf16[8192,2048]{1,0} convolution(%a, %b), dim_labels=bf_io->bf"]
    unknown = work("w", 1, "inner").replace("1500000", str(2**63 - 1))
    milliseconds = 2 * 8192 * 4096 * 2048 / (0.88 * 197e9) + 2 * 14 * 2048**2 / (0.32 * 820e6)
    assert priced(unknown, inner=inner) == (milliseconds, 0)


def expert_seconds(*lines):
    body = "".join(f"  {line}\n" for line in (SHARD, WHOLE, *lines))
    cost = price(f"ENTRY %main (a: f32[]) -> f32[] {{\n{body}}}\n", parse_slice("v5e-8"))
    return pytest.approx((1e3 * cost.expert_traffic, 1e3 * cost.expert_waiting), abs=0.01)


def test_expert_traffic_is_hidden_only_while_the_core_works():
    def start(scope):
        buffers = "ragged-all-to-all-start(%whole, %whole)"
        return f'%s = s8[1]{{0}} {buffers}, {ALL}, metadata={{op_name="jit/{scope}/ragged_all_to_all"}}'

    ours, done = start("expert_exchange"), "%d = s8[1]{0} ragged-all-to-all-done(%s)"
    other, whole = f"%g = s8[1]{{0}} all-gather(%shard), {ALL}", 2 * RING
    assert expert_seconds(ours, done, work("a", 5)) == (whole, whole)
    assert expert_seconds(ours, work("a", 0.5), done) == (whole, whole - 0.5)
    assert expert_seconds(ours, work("a", 5), done, other) == (whole, 0)
    assert expert_seconds(ours, other, work("a", 5), done) == (whole, whole)  # That one waits for the links.
    assert expert_seconds(start("attention"), done) == (0, 0)
    assert expert_seconds(start("expert_exchange/sending_45000000_rows"), done) == (RING, RING)


def test_rows_that_splash_runs_end_to_end_are_priced_apart():
    operands = ["%grid = s8[1,8,4]{2,1,0} parameter(2)", "%q = bf16[16,4096,256]{2,1,0} parameter(3)"]
    call = 'custom-call(%grid, %q), custom_call_target="tpu_custom_call", metadata={op_name="joins_2_rows"}'
    operations = 2 * 16 * (1 + 2 + 3 + 4) * 2 * (2 * 512 * 512 * 256)
    assert priced(*operands, f"%splash_mha_fwd.1 = f32[1]{{0}} {call}") == (1e3 * operations / 98.5e12, 0)


@pytest.mark.parametrize(("between", "waiting"), [(1, 2.7), (5, 0)])
def test_a_receive_from_another_slice_waits_for_its_send(between, waiting):
    """11.25 MB at 3.125 GB/s take 3.6 ms, and 0.1 ms more to start."""
    marks = (
        'frontend_attributes={_xla_host_transfer_rendezvous="a",_xla_megascale_transfer_type="ONE_TO_ONE"}'
    )
    send = f"%s = (s8[11250000]{{0}}, u32[], token[]) send(%shard), {marks}"
    done = f"%d = (s8[11250000]{{0}}, token[]) recv-done(%r), {marks}"
    assert priced(send, work("a", between), done, work("b", 9)) == (between + 9, waiting)

"""Each building block of the kernels, on its own."""

import ctypes
import itertools

import jax
import numpy as np
import pytest

from jax_cutlass._src.kernels.families import simt
from jax_cutlass._src.kernels.families.simt import SimtPlan
from jax_cutlass._src.kernels.params import divisor
from jax_cutlass._src.kernels.source import Source
from jax_cutlass._src.runtime import nvrtc
from tests import emulator
from tests.emulator.build import host_library
from tests.probe import probe
from tests.support import integers, matmul, only_plans

_VISIT = """
#include "jax_cutlass/kernel/simt_gemm.h"
using namespace jc;
template <class Map, int kContiguous, int kThreads>
void visit(int* owners, int* counts) {
  for (int thread = 0; thread < kThreads; ++thread) {
    if (!Map::is_active(thread)) continue;
    const PitchLinear first = Map::first(thread);
    for (int s = 0; s < Map::kIterationsStrided; ++s)
      for (int c = 0; c < Map::kIterationsContiguous; ++c)
        for (int v = 0; v < Map::kWidth; ++v) {
          const int index = (first.strided + s * Map::kDeltaStrided) * kContiguous +
                            first.contiguous + c * Map::kDeltaContiguous + v;
          owners[index] = thread;
          ++counts[index];
        }
  }
}
"""


def visited(maps):
    """For each (type, lines, line, threads): every element's owner, and its number of accesses."""
    functions = [
        f'extern "C" void f{i}(int* o, int* c) {{ visit<{name}, {line}, {threads}>(o, c); }}'
        for i, (name, _, line, threads) in enumerate(maps)
    ]
    library = ctypes.CDLL(host_library(_VISIT + "\n".join(functions)))
    for i, (_, lines, line, _) in enumerate(maps):
        # The spare lines show an access past the tile's end.
        owners, counts = np.zeros((2, 4 * lines, line), np.intc)
        getattr(library, f"f{i}")(owners.ctypes, counts.ctypes)
        assert not counts[lines:].any()
        yield owners[:lines], counts[:lines]


def thread_maps_in_use():
    for tile in simt.TILES[1]:
        for outer, along_k in itertools.product((tile.m, tile.n), (0, 1)):
            operand = f"OperandTile<{outer}, {tile.k}, {along_k}, {int(tile.k_major)}>"
            shape = (outer, tile.k) if along_k else (tile.k, outer)
            for loader in ("AsyncTileLoader<", "RegisterTileLoader<float, "):
                for name in ("ScalarMap", "VectorMap"):
                    yield f"{loader}{operand}, {tile.threads}>::{name}", *shape, tile.threads
        band = tile.m * 4 // tile.thread_m
        storage = f"EpilogueSharedStorage<{band}, {tile.n}, {tile.slices}>"
        for width in (1, 4):
            reader = f"SkewedTileReader<{storage}, {tile.threads}, {width}>"
            yield f"{reader}::Map", band, tile.n, tile.threads


@pytest.mark.emulator
def test_every_thread_map_covers_its_tile_exactly_once():
    maps = sorted(set(thread_maps_in_use()))
    for (name, *_), (_, counts) in zip(maps, visited(maps), strict=True):
        assert (counts == 1).all(), name


@pytest.mark.emulator
def test_the_two_arrangements_partition_a_line_differently():
    name = "StripMinedThreadMap<16, 4, 8, 2, Arrangement::{}, 4>".format
    maps = [(name(form), 4, 16, 8) for form in ("kInterleaved", "kThreadContiguous")]
    (interleaved, _), (contiguous, _) = visited(maps)
    assert interleaved[2].tolist() == [0, 0, 1, 1, 2, 2, 3, 3] * 2
    assert contiguous[3].tolist() == [4] * 4 + [5] * 4 + [6] * 4 + [7] * 4


_TILE = """
struct Tile {
  static constexpr int kTileM = 16, kTileN = 32, kTileK = 8, kSlices = %d;
  static constexpr int kThreadM = 4, kThreadN = 4, kLanesM = 4;
};
"""

_PIPELINE = """
struct Negate { JC_DEVICE float operator()(float value) const { return -value; } };
struct Pipeline {
  using TileA = OperandTile<16, 8, true, false>;
  using TileB = OperandTile<32, 8, false, false>;
  using LoaderA = %s;
  using LoaderB = %s;
  using WarpOp = SimtWarpOp<Tile, TileA, TileB>;
  static constexpr int kStages = %d, kPieces = 1;
};
"""


@pytest.mark.parametrize(
    ("loaders", "stages", "sign"),
    [
        (
            [
                "RegisterTileLoader<float, TileA, 32, false, Negate>",
                "RegisterTileLoader<float, TileB, 32>",
            ],
            2,
            -1,
        ),
        (["AsyncTileLoader<TileA, 32>", "AsyncTileLoader<TileB, 32>"], 5, 1),
    ],
)
def test_the_mainloop_adds_to_given_accumulators_and_transforms_operands(loaders, stages, sign):
    body = """
      Accumulators<Tile> accum;
      for (int i = 0; i < 16; ++i) accum.values[i / 4][i % 4] = 1000;
      const ThreadPosition at = SimtThreadLayout<Tile>::position(thread);
      const Panel<float> a{params.in, 50, 16, 50, false}, b{params.in + 800, 32, 32, 50, false};
      PipelinedMainloop<Pipeline>({a, thread}, {b, thread}, {at, {}, {}}, shared_memory())
          .accumulate(50, accum, [](int) {});
      for (int i = 0; i < 16; ++i) {
        put((at.row + i / 4) * 32 + at.column + i % 4, accum.values[i / 4][i % 4]);
      }
    """
    a, b = np.asarray(integers(16, 50)), np.asarray(integers(50, 32))
    declarations = _TILE % 1 + _PIPELINE % (*loaders, stages)
    result = probe(body, (16, 32), np.append(a, b), declarations=declarations)
    np.testing.assert_array_equal(result, 1000 + sign * a @ b)


@pytest.mark.parametrize("vectors", ["true", "false"])
def test_the_epilogue_sums_slices_and_calls_any_visitor(vectors):
    visitor = f"""
      struct Doubled : StoreVisitor<float> {{
        using StoreVisitor::StoreVisitor;
        JC_DEVICE bool takes_vectors(int) const {{ return {vectors}; }}
        template <int kWidth>
        JC_DEVICE auto visit(const Vector<float, kWidth> (&accum)[1], Inputs<kWidth>) const {{
          Outputs<kWidth> doubled;
          for (int v = 0; v < kWidth; ++v) doubled[v] = 2 * accum[0][v];
          return doubled;
        }}
      }};
    """
    body = """
      const ThreadPosition at = SimtThreadLayout<Tile>::position(thread);
      Accumulators<Tile> accum;
      for (int i = 0; i < 16; ++i) {
        const int index = (at.slice * 16 + at.row + i / 4) * 32 + at.column + i % 4;
        accum.values[i / 4][i % 4] = load_global<1>(params.in + index)[0];
      }
      const Doubled visitor({params.out, 28, {}}, {});
      SimtEpilogue<Tile, Doubled>(visitor, {0, 0, 13, 28}, shared_memory(), thread).write(accum);
    """
    slices = np.asarray(integers(2, 16, 32, limit=1000))
    result = probe(body, (13, 28), slices, threads=64, declarations=_TILE % 2 + visitor)
    np.testing.assert_array_equal(result, 2 * slices.sum(0)[:13, :28])


_FILL_STORAGE = """
  using Storage = EpilogueSharedStorage<8, 16, 2>;
  const Storage storage(shared_memory());
  for (int i = thread; i < 256; i += 32) {
    store_shared<1>(storage.at(i / 128, i / 16 % 8, i % 16), {{static_cast<float>(i)}});
  }
  sync_block();
"""


@pytest.mark.parametrize("width", [1, 4])
def test_the_reader_finds_each_slice_of_the_storage_past_the_skew(width):
    body = f"""
      using Reader = SkewedTileReader<Storage, 32, {width}>;
      const Reader reader(storage, thread);
      for (int slice = 0; slice < 2; ++slice)
        for (int s = 0; s < Reader::Map::kIterationsStrided; ++s)
          for (int v = 0; v < {width}; ++v)
            put(slice * 128 + reader.row(s) * 16 + reader.column(0) + v,
                reader.load(slice, 0, s)[v]);
    """
    assert probe(_FILL_STORAGE + body, (256,)).tolist() == list(range(256))


@pytest.mark.emulator
def test_the_storage_prints_itself(capfd):
    probe(_FILL_STORAGE + "if (thread == 0) { storage.debug_print(); fflush(stdout); }", (1,))
    lines = capfd.readouterr().out.splitlines()
    assert len(lines) == 16
    assert lines[13] == "slice 1 row 5: " + " ".join(map(str, range(208, 224)))


@pytest.mark.emulator
@pytest.mark.parametrize("tile", simt.TILES[1])
@pytest.mark.parametrize("spare_columns", [0, 1])
def test_the_epilogue_has_no_bank_conflict(instruments, tile, spare_columns):
    instruments.count_banks = 1
    a, b = integers(tile.m, 4), integers(4, tile.n - spare_columns)
    with only_plans(lambda plan: isinstance(plan, SimtPlan) and plan.tile == tile):
        jax.jit(lambda: matmul(a, b))().block_until_ready()
    for file in ("simt_epilogue.h", "skewed_tile_reader.h"):
        requests, conflicts = emulator.take_bank_use(file)
        assert requests >= tile.m * tile.n * tile.slices // 32
        assert conflicts == 0, file


@pytest.mark.parametrize("value", [1, 3, 7, 64, 641, 50257, 2**31 - 1])
def test_a_divisor_is_exact_up_to_its_limit(value):
    edges = np.array([0, 1, value - 1, value, (2**31 - 1) // value * value - 1, 2**31 - 1])
    dividends = np.append(edges, np.random.default_rng(0).integers(2**31, size=26))
    halves = np.concatenate([divmod(np.append(dividends, [*divisor(value).values()]), 2**16)]).T
    body = """
      const auto word = [&](int i) {
        const auto halves = load_global<2>(params.in + 2 * i);
        return static_cast<unsigned>(halves[0]) << 16 | static_cast<unsigned>(halves[1]);
      };
      const unsigned quotient = Divisor{word(32), word(33), word(34)}.divide(word(thread)).quotient;
      put(2 * thread, quotient >> 16);
      put(2 * thread + 1, quotient & 0xffff);
    """
    quotients = probe(body, (32, 2), halves).astype(int) @ [2**16, 1]
    np.testing.assert_array_equal(quotients, dividends // value)


def test_a_member_assertion_checks_the_offset_and_the_size():
    def compile_with(offset, size):
        text = f"""
          #include "jax_cutlass/tile/tensor_ref.h"
          struct Params {{ int first; jc::TensorRef<float> b[2]; }};
          JC_ASSERT_MEMBER(Params, b[1].batch_strides, {offset}, {size});
        """
        nvrtc.compile_cubin(Source("members", text), "sm_80")

    compile_with(72, 32)
    for wrong in [(68, 32), (72, 8)]:
        with pytest.raises(RuntimeError, match=r"b\[1\].batch_strides at another offset"):
            compile_with(*wrong)

// A CTA's work and its shared memory, as all three kinds of its warps see them.
#pragma once

#include "arch/sm90/pipeline.cuh"
#include "arch/sm90/tensor_map.h"
#include "ops/feed_forward/routes.cuh"

namespace opforge::feed_forward {

using Barrier = cutlass::arch::ClusterBarrier;

struct KernelParams : Params {
  CUtensorMap maps[kRoles];
  bool loads_early;  ///< Before the PDL wait.
};

struct Box {
  sm80::SwizzledTile<kUnitRows> atoms[kBoxAtoms];
};
static_assert(sizeof(Box) == kBoxBytes);

/// What a producer tells a multiplier of a box. One without atoms ends the multiplier's work.
struct alignas(16) Label {
  int first_atom, atoms;
  int16_t role, place;
  bool is_fp8, has_wide_scales;
};

/// Weights go from a producer to a multiplier, and their products to the finishers. The number of
/// stages is a multiple of the multipliers' and the producers', so each warp keeps to its own.
struct Shared {
  sm90::Pipeline<kMostStages> weights, products;
  uint64_t has_input[kSteps];
  Label labels[kMostStages];
  Gatherer::Barriers gathered;
  Routes routes;

  static OPFORGE_DEVICE Box& box(int stage) {
    return reinterpret_cast<Box*>(sm80::aligned_shared<char>() + SharedLayout::kFixedBytes)[stage];
  }
  /// Of the row's atoms. bfloat16 ones fill the first two words.
  static OPFORGE_DEVICE uint32_t* scales(const Params& p, int stage, int row) {
    return sm80::aligned_shared<uint32_t>() + p.shared.scales / 4u +
           (stage * kUnitRows + row) * kBoxAtoms;
  }
  /// [num_tokens, kUnitRows]
  static OPFORGE_DEVICE float* products_in(const Params& p, int stage) {
    return sm80::aligned_shared<float>() + p.shared.products / 4u +
           stage * p.num_tokens * kUnitRows;
  }
  static OPFORGE_DEVICE BFloat16* input(const Params& p, int token) {
    return sm80::aligned_shared<BFloat16>() + p.shared.inputs / 2u + token * p.shared.input_stride;
  }
};
static_assert(sizeof(Shared) <= SharedLayout::kFixedBytes && kMultipliers % kProducers == 0);

OPFORGE_DEVICE Shared& shared() { return *sm80::aligned_shared<Shared>(); }

/// A warp's place in the ring.
struct Cursor : sm90::Cursor<kMostStages> {
  OPFORGE_DEVICE void advance(const Params& p, int boxes) {
    if (stage += boxes; stage >= p.shared.stages) stage -= p.shared.stages, phase ^= 1;
  }
};

/// Deals out one run of items after another, going on from where the last one stopped.
struct RoundRobin {
  int next, takers;

  template <class F>
  OPFORGE_DEVICE void take(int count, F f) {
#pragma unroll 1
    for (; next < count; next += takers) f(next);
    next -= count;
  }
};

/// An earlier dependent would find the kernel before this one still there, and no room.
inline constexpr Role kTriggeringStep = kRoutedUp;

struct Unit {
  Role role;
  int place;  ///< Of a routed expert, or -1.
  int index;
};

/// Calls begin(role) before each step, and f(unit) for this CTA's units of it. Those of kDown are
/// the same as those of kOutProj, so a thread finds the stream where it has left it.
template <class Begin, class F>
OPFORGE_DEVICE void for_own_units(const Params& p, const Routes& routes, Begin begin, F f) {
  RoundRobin units{static_cast<int>(blockIdx.x), static_cast<int>(gridDim.x)};
#pragma unroll 1
  for (int step = 0; step < kSteps; ++step) {
    const auto role = static_cast<Role>(step);
    const int count = p.matrices[role].units;
    if (role == kDown) units.next = blockIdx.x;
    begin(role);
    const int first = role == kRoutedUp ? 0 : -1, end = role == kRoutedUp ? routes.count() : 0;
#pragma unroll 1
    for (int place = first; place < end; ++place)
      units.take(count, [&](int index) { f(Unit{role, place, index}); });
  }
}

/// Among a token's activations.
OPFORGE_DEVICE int first_activation(const Params& p, int choice) {
  return p.matrices[kDown].k + choice * p.matrices[kRoutedDown].k;
}

}  // namespace opforge::feed_forward

// A warp that loads boxes of weights and their scales, as far ahead as the ring allows.
#pragma once

#include "ops/feed_forward/schedule.cuh"

namespace opforge::feed_forward {

class Producer {
 public:
  OPFORGE_DEVICE Producer(const KernelParams& p, int index)
      : p_(p), boxes_{index, kProducers}, credit_(p.boxes_in_flight) {
    head_.stage = oldest_.stage = index;
  }

  OPFORGE_DEVICE void run() {
    const Routes& routes = shared().routes;
    const bool is_first = boxes_.next == 0;
    if (const int role = lane(); is_first && role < kRoles && p_.matrices[role].k > 0)
      cute::prefetch_tma_descriptor(&p_.maps[role]);
    if (!p_.loads_early) simt::pdl_wait();
    const auto begin = [&](Role role) {
      if (role == kTriggeringStep) simt::pdl_launch_dependents();
      if (role == kRoutedUp && p_.top_k > 0) await_routes(is_first);
    };
    for_own_units(p_, routes, begin, [&](Unit unit) {
      const int more = unit.role == kDown ? routes.count() : 0;
#pragma unroll 1
      for (int i = -1; i < more; ++i) load(i < 0 ? unit : Unit{kRoutedDown, i, unit.index});
    });
    boxes_.take(kMultipliers, [&](int) {
      shared().weights.await_empty(head_);
      if (lane() == 0) announce({}, 0);
      hand_over();
    });
    sm80::await_all_copies();
  }

 private:
  static constexpr int kPrefetchCycles =
      300;  ///< For a piece, at an SM's share of the memory's rate.

  static OPFORGE_DEVICE int lane() { return threadIdx.x % 32; }

  /// Until then the memory is idle, so later weights come into the L2.
  OPFORGE_DEVICE void await_routes(bool prefetches) const {
    const uint64_t* made = &shared().has_input[kLogits];
#pragma unroll 1
    for (int i = blockIdx.x; prefetches && i < p_.upcoming.pieces; i += gridDim.x) {
      if (Barrier::test_wait(made, 0, true)) break;
      if (lane() == 0)
        simt::prefetch_early(p_.upcoming.data + i * Upcoming::kPiece, Upcoming::kPiece);
      for (const auto begin = clock(); clock() - begin < kPrefetchCycles;) continue;
    }
    Barrier::wait(made, 0);
  }

  OPFORGE_DEVICE void load(Unit unit) {
    const Matrix& m = p_.matrices[unit.role];
    boxes_.take(m.boxes, [&](int box) {
      const int expert = unit.place < 0 ? 0 : shared().routes.expert(unit.place);
      const int first_row = unit.index * (m.gated ? kUnitRows / 2 : kUnitRows);
      const int atom = box * kBoxAtoms;
      const Label label{atom,
                        least(m.atoms - atom, kBoxAtoms),
                        static_cast<int16_t>(unit.role),
                        static_cast<int16_t>(unit.place),
                        m.format == Format::fp8,
                        m.has_wide_scales};
      pace();
      shared().weights.await_empty(head_);
      if (lane() == 0) {
        cute::SM90_TMA_LOAD_5D::copy(&p_.maps[unit.role], announce(label, kBoxBytes),
                                     sm90::kReadOnce, &Shared::box(head_.stage), 0, first_row, 0,
                                     atom, expert);
      }
      if (label.is_fp8) copy_scales(m, expert, first_row, atom);
      hand_over();
    });
  }

  /// More loads than keep the memory busy would only queue up in front of the exchanges.
  OPFORGE_DEVICE void pace() {
    if (credit_ > 0) {
      --credit_;
      return;
    }
    shared().weights.await_full(oldest_);
    oldest_.advance(p_, kProducers);
  }

  OPFORGE_DEVICE uint64_t* announce(const Label& label, int bytes) {
    shared().labels[head_.stage] = label;
    return shared().weights.expect(head_, bytes);
  }

  /// Two lanes to a row. Past the last row or atom, they repeat it.
  OPFORGE_DEVICE void copy_scales(const Matrix& m, int expert, int first_row, int atom) {
    const int own = lane() % kUnitRows, shift = m.has_wide_scales ? 0 : 1;
    const int row =
        m.gated ? first_row + own % 8 + own / 8 * (m.rows / 2) : least(first_row + own, m.rows - 1);
    const auto* from =
        reinterpret_cast<const uint32_t*>(m.at<char, Format::fp8>(expert, row).scales);
    const auto copy = [&](int word) {
      sm80::copy_async<4, 64>(Shared::scales(p_, head_.stage, own) + word,
                              from + least((atom >> shift) + word, (m.atoms - 1) >> shift), true);
    };
    copy(lane() / kUnitRows);
    if (m.has_wide_scales) copy(lane() / kUnitRows + 2);
  }

  OPFORGE_DEVICE void hand_over() {
    shared().weights.arrive_after_copies(head_);
    head_.advance(p_, kProducers);
  }

  const KernelParams& p_;
  RoundRobin boxes_;
  Cursor head_, oldest_;
  int credit_;
};

}  // namespace opforge::feed_forward

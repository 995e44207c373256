// Logit bias, and the repetition, presence and frequency penalties, with a thread for each vector.
#include "arch/simt/vector.cuh"
#include "ops/sampling/params.h"

namespace opforge {
namespace {

using namespace simt;

template <class T, int N>
struct PenalizeVector {
  static constexpr int kVector = N;
  PenaltyParams p;

  OPFORGE_DEVICE void operator()(int64_t row, int64_t column) const {
    Vector<float, N> logits = load_floats<N>(p.logits.row<T>(row) + column);
    if (const int64_t slot = p.slots(row); in_range(slot, p.num_slots)) {
      float* counts_at = p.counts.row<float>(slot) + column;
      Vector<float, N> counts = load<N>(counts_at), bias{};
      if (p.bias.data) bias = load<N>(p.bias.row<float>(slot) + column);
      const int64_t new_token = p.new_tokens.present ? p.new_tokens(row) : -1;
#pragma unroll
      for (int i = 0; i < N; ++i) {
        if (column + i == new_token) counts_at[i] = counts[i] = p.counted(counts[i]);
        logits[i] = p.penalize(row, logits[i] + bias[i], counts[i]);
      }
    }
    store_floats(p.out.row<T>(row) + column, logits);
  }
};

}  // namespace

void penalties_simt(const PenaltyParams& p, const Launch& launch) {
  map_float_vectors<PenalizeVector>(launch, p.num_rows, p.vocabulary,
                                    common_vector(p.vocabulary, p.out, p.logits, p.counts, p.bias),
                                    p);
}

}  // namespace opforge

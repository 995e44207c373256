// Gated DeltaNet's log decay and beta, with a thread for each token and head.
#include "arch/simt/math.cuh"
#include "arch/simt/vector.cuh"
#include "ops/gdn/gating.h"
#include "ops/gdn/params.h"

namespace opforge {
namespace {

using namespace simt;

template <class T>
struct Gate {
  static constexpr int kVector = 1;
  GatingParams p;

  OPFORGE_DEVICE void operator()(int64_t row, int64_t head) const {
    const float x = as_float(p.a.row<T>(row)[head]) + p.dt_bias.at<T>(head);
    const float beta = sigmoid<Math>(as_float(p.b.row<T>(row)[head]));
    p.g.row<float>(row)[head] = log_decay<Math>(p.a_log.at<T>(head), x);
    p.beta.row<float>(row)[head] = beta;
  }
};

}  // namespace

void gating_simt(const GatingParams& p, const Launch& launch) {
  dispatch_float(p.dtype, [&](auto type) {
    map_vectors(launch, p.num_rows, p.num_heads, Gate<type_of<decltype(type)>>{p});
  });
}

}  // namespace opforge

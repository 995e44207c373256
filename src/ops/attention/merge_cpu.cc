// Merges two partial attention results by their LSEs, row by row.
#include "arch/cpu/parallel.h"
#include "arch/cpu/vec.h"
#include "core/dispatch.h"
#include "ops/attention/params.h"

namespace opforge::OPFORGE_ISA {

void merge_states_cpu(const MergeParams& p, const Launch& launch) {
  const bool in_place = p.out.data == p.out_a.data || p.out.data == p.out_b.data;
  const int64_t bytes = 3 * p.num_rows * p.head_dim * size_of(p.dtype);
  const Stores stores = in_place ? Stores::cached : stores_for(launch, bytes);
  dispatch_float(p.dtype, [&](auto type) {
    using T = type_of<decltype(type)>;
    parallel_for(launch, p.num_rows, p.head_dim, [&](int64_t row) {
      const MergeParams::Shares shares = p.shares(row);
      const T* a = p.out_a.row<T>(row);
      const T* b = p.out_b.row<T>(row);
      transform(
          p.out.row<T>(row), 0, p.head_dim,
          [=](int64_t i, auto n) {
            return (shares.a == 0 ? Vec{} : load_streaming(a + i, n) * shares.a) +
                   (shares.b == 0 ? Vec{} : load_streaming(b + i, n) * shares.b);
          },
          stores);
      *p.lse.row<float>(row) = shares.lse;
    });
  });
}

}  // namespace opforge::OPFORGE_ISA

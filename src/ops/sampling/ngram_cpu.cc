// Drafts by look-up in a sequence's own text, with a thread for each sequence.
#include "arch/cpu/parallel.h"
#include "ops/sampling/ngram.h"

namespace opforge::OPFORGE_ISA {

void ngram_cpu(const NgramParams& p, const Launch& launch) {
  parallel_for(launch, p.num_rows, p.width, [&](int64_t row) {
    const NgramParams::Text text = p.text(row);
    Rank best = 0;
    for (int end = 1; end < text.length; ++end) best = greatest(best, p.match(text, end));
    for (int64_t i = 0; i < p.count; ++i) p.out.row<int64_t>(row)[i] = p.draft(text, best, i);
  });
}

}  // namespace opforge::OPFORGE_ISA

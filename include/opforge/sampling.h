#pragma once

#include "opforge/context.h"

namespace opforge {

/// One value for all rows, or a tensor with one for each: float32 for a float, or else an index
/// type.
template <class T>
struct PerRow {
  PerRow(T all) : value(all) {}
  PerRow(const Tensor& each) : values(each) {}

  T value{};
  OptionalTensor values;
};

/// The filters apply in this order, each to what the one before has left.
struct SamplingOptions {
  PerRow<float> temperature = 1;  ///< 0 takes the best token.
  PerRow<int64_t> top_k = 0;      ///< Keeps exactly so many tokens. 0 or less keeps all.
  PerRow<float> top_p = 1;        ///< Keeps the fewest of the best whose mass reaches this share.
  PerRow<float> min_p = 0;        ///< Keeps those that are at least this likely beside the best.
};

/// Draws `out` [num_rows], int64, from `logits` [num_rows, vocabulary]. Ties rank the lower token
/// first, NaN counts as -inf, and a row with nothing else gives token 0. A draw depends only on its
/// row's logits, options, seed and step. `seeds` and `steps` are [num_rows]; steps default to 0.
OPFORGE_API void sample(const Context& ctx, const Tensor& out, const Tensor& logits,
                        const Tensor& seeds, const OptionalTensor& steps = {},
                        const SamplingOptions& options = {});

/// The log-softmax of `logits` [num_rows, vocabulary] at `token_ids` [num_rows], or 0 for a
/// negative id; and the likeliest tokens, best first and ties to the lower, in `top_ids` (int64)
/// and `top_logprobs`, both [num_rows, top]. Results are float32, and NaN for a row with NaN or
/// +inf.
OPFORGE_API void token_logprobs(const Context& ctx, const Tensor& logprobs, const Tensor& top_ids,
                                const Tensor& top_logprobs, const Tensor& logits,
                                const Tensor& token_ids, int64_t top = 0);

/// They apply in this order.
struct Penalties {
  OptionalTensor bias;           ///< float32, like `counts`. It is added.
  PerRow<float> repetition = 1;  ///< Divides a seen token's logit, or multiplies a negative one.
  PerRow<float> presence = 0;    ///< Is taken from the logit of a token that has been generated.
  PerRow<float> frequency = 0;   ///< Likewise, once for each time.
};

/// `counts` is float32 [num_slots, vocabulary]: how often each sequence has generated each token,
/// or -1 for one that is only in its prompt. Row r of `logits` belongs to `slots[r]`, and is copied
/// where that is negative. Its `new_tokens[r]`, unless negative, is first counted, in place.
OPFORGE_API void apply_penalties(const Context& ctx, const Tensor& out, const Tensor& logits,
                                 const Tensor& counts, const Tensor& slots,
                                 const OptionalTensor& new_tokens = {},
                                 const Penalties& penalties = {});

/// Guesses the next `count` tokens of each sequence into `out` [num_rows, count], int64: what
/// followed the latest of the longest earlier matches of its last tokens, up to `longest` of them.
/// Row r's tokens are the first `lengths[r]` of row `slots[r]`, or r, of `history`. Padding, and a
/// sequence whose last token is new, get -1.
OPFORGE_API void ngram_drafts(const Context& ctx, const Tensor& out, const Tensor& history,
                              const Tensor& lengths, int64_t count,
                              const OptionalTensor& slots = {}, int64_t longest = 8);

}  // namespace opforge

// What the persistent kernel of fused_feed_forward is given. It takes bfloat16 alone.
#pragma once

#include "ops/moe/direct.h"

namespace opforge::feed_forward {

inline constexpr int kMostTokens = 16, kMostSlots = 160, kMostStages = 16;
inline constexpr int kFinishers = 4, kProducers = 2, kMultipliers = 8;  ///< Warps, in this order.

/// CTAs take *units* of 16 weight rows, which reach them in *boxes* of four atoms. Here an atom is
/// 128 bytes of a row, whatever the format.
inline constexpr int kUnitRows = 16, kAtomBytes = 128, kBoxAtoms = 4;
inline constexpr int kBoxBytes = kUnitRows * kAtomBytes * kBoxAtoms;
inline constexpr int kScaleBytes = kUnitRows * kBoxAtoms * sizeof(float);  ///< Of a box.

/// Plain or FP8 weights. One that a layer lacks has a K of zero.
struct Matrix : Weights {
  int experts = 0, rows = 0, k = 0;
  int units = 0, boxes = 0, atoms = 0;  ///< Of an expert, a unit and a row.
  bool gated = false;                   ///< A unit is then 8 gate rows, and their 8 up rows.
};

/// The steps, by the matrix that each multiplies by. kDown is the dense MLP's, and each of its
/// units goes on over the same rows of kRoutedDown.
enum Role { kOutProj, kRouter, kDenseUp, kRoutedUp, kDown, kIn, kExtra, kRoutedDown, kRoles };
inline constexpr int kSteps = kRoutedDown;

/// [num_tokens, width], which every CTA reads before a step. A step without any keeps the last.
struct Input {
  BFloat16* data = nullptr;
  int64_t stride = 0;
  int width = 0;
  int offset = 0;  ///< In a token's row of shared memory.
};

/// The inputs in the workspace. A token's activations are the dense MLP's, and then each choice's.
/// A sum is already multiplied by the norm's weight, and followed by each unit's sum of squares as
/// a float: the norm's scale is applied to the products. Logits are a Router's keys, of 32 bits.
inline constexpr Role kFirstSum = kRouter, kLogits = kDenseUp, kActivations = kDown,
                      kSecondSum = kIn;
constexpr int width_of_sum(int hidden_size) { return hidden_size + 2 * hidden_size / kUnitRows; }

/// A CTA's shared memory is a fixed part, the ring's boxes, their scales and products, and the
/// inputs.
struct SharedLayout {
  static constexpr int kFixedBytes = 5 * 1024;

  int stages = 0;
  int scales = 0, products = 0, inputs = 0, bytes = 0;  ///< Offsets.
  int input_stride = 0;
};

struct Params {
  int num_tokens, hidden_size;
  Matrices out, sum, residual;
  Matrix matrices[kRoles];
  Input inputs[kSteps];
  int workspace_bytes;  ///< From the first sum on.
  const BFloat16 *norm_weight, *in_norm_weight;
  Coefficients bias;
  float eps, weight_offset;
  Activation activation;
  int top_k;
  bool renormalize;

  SharedLayout shared;
  int boxes_in_flight;  ///< For each producer.
  Upcoming upcoming;    ///< Some of the in-projection.
};

void persistent_sm90(const Params&, const Launch&);

}  // namespace opforge::feed_forward

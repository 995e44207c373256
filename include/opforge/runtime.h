// What the library found on this machine, and the settings that steer kernel selection.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "opforge/tensor.h"

namespace opforge {

/// Families of kernels. A GPU runs its own tier and those below it, down to `simt`.
enum class Tier : uint8_t { cpu, simt, sm80, sm90 };

/// Instruction sets of the `cpu` tier. Every processor but x86-64 uses `baseline`.
enum class Isa : uint8_t { baseline, avx2, avx512, avx512_bf16 };

struct Settings {
  Tier max_tier = Tier::sm90;      ///< OPFORGE_TIER
  Isa max_isa = Isa::avx512_bf16;  ///< OPFORGE_ISA
  bool debug = false;              ///< OPFORGE_DEBUG: check a GPU's indices on the host.
  bool dependent_launch = true;    ///< OPFORGE_DEPENDENT_LAUNCH: overlap consecutive kernels.
  /// OPFORGE_CONSTANT_WEIGHTS: a promise that no kernel which may still be running on the stream
  /// writes a call's weights, their scales, norm weights or tables. Kernels then load them while
  /// their predecessors run. Results have the same bits.
  bool constant_weights = false;
  /// OPFORGE_BATCH_INVARIANT: only kernels whose result for a token has the same bits, whatever
  /// else is in the call and however its sequence is cut into calls.
  bool batch_invariant = false;
};

/// The calling thread's settings, which start from the environment.
OPFORGE_API Settings& settings();

/// All that the tuning rules know about a device.
struct DeviceInfo {
  const char* name = "";
  Tier tier = Tier::cpu;  ///< The best that both the device and this build have.
  Isa isa = Isa::baseline;
  int num_units = 1;  ///< SMs, or CPU threads.
  int warp_size = 32;
  int64_t shared_bytes = 0;  ///< The most that one CTA can have.
  int64_t l2_bytes = 0;
  bool dependent_launch = false;
  bool batch_invariant = false;  ///< The setting, within a call. describe() leaves it false.
};

OPFORGE_API DeviceInfo describe(Device device);

/// Zero where there is no driver, or the library was built without CUDA.
OPFORGE_API int num_gpus();

/// The kernels of the calling thread's latest operator, in order of first launch.
OPFORGE_API const std::vector<std::string_view>& last_kernels();

/// How the calling thread's latest operator ran, as words CHOICE=OPTION, such as
/// "moe=sorted w13=gemm_sm90/tile128x256 w2=gemm_sm90/tile128x256/multicast2". Options belong to
/// one build, and may change with the next.
OPFORGE_API std::string last_plan();

/// Each other option that the choices of last_plan() had, as a plan of one word.
OPFORGE_API std::vector<std::string> other_plans();

/// Overrules the tuning rules in the calling thread's later calls, for the choices that `plan`
/// names. An operator that makes such a choice, and lacks that option, throws. The plan starts as
/// OPFORGE_PLAN.
OPFORGE_API void force_plan(std::string_view plan);
OPFORGE_API std::string forced_plan();

struct BuildInfo {
  const char* version;
  const char* compiler;
  const char* cuda_version;        ///< Empty without CUDA.
  const char* cuda_architectures;  ///< Empty without CUDA.
  std::vector<Tier> tiers;
};

OPFORGE_API BuildInfo build_info();

OPFORGE_API const char* name_of(DType dtype);
OPFORGE_API const char* name_of(Tier tier);
OPFORGE_API const char* name_of(Isa isa);
OPFORGE_API Tier parse_tier(std::string_view name);
OPFORGE_API Isa parse_isa(std::string_view name);

}  // namespace opforge

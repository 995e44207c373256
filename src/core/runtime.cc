#include "opforge/runtime.h"

#include <algorithm>
#include <cstdlib>

#if defined(_OPENMP)
#include <omp.h>
#endif

#include "core/gpu.h"

namespace opforge {
namespace {

constexpr const char* kDTypeNames[] = {"float32", "float16", "bfloat16", "float8_e4m3fn",
                                       "int32",   "int64",   "uint8",    "bool"};
constexpr const char* kTierNames[] = {"cpu", "simt", "sm80", "sm90"};
constexpr const char* kIsaNames[] = {"baseline", "avx2", "avx512", "avx512_bf16"};
constexpr const char* kFlagNames[] = {"0", "1"};

template <class T, size_t kCount>
T parse(const char* what, std::string_view text, const char* const (&names)[kCount]) {
  std::string choices;
  for (size_t i = 0; i < kCount; ++i) {
    if (text == names[i]) return static_cast<T>(i);
    choices += std::string(i ? ", " : "") + names[i];
  }
  throw InvalidArgument(std::string(what) + " must be one of " + choices + ", got '" +
                        std::string(text) + "'");
}

template <class T, size_t kCount>
void read_variable(const char* variable, T& value, const char* const (&names)[kCount]) {
  const char* text = std::getenv(variable);
  if (text != nullptr && *text != '\0') value = parse<T>(variable, text, names);
}

Settings settings_from_environment() {
  Settings result;
  read_variable("OPFORGE_TIER", result.max_tier, kTierNames);
  read_variable("OPFORGE_ISA", result.max_isa, kIsaNames);
  read_variable("OPFORGE_DEBUG", result.debug, kFlagNames);
  read_variable("OPFORGE_DEPENDENT_LAUNCH", result.dependent_launch, kFlagNames);
  read_variable("OPFORGE_CONSTANT_WEIGHTS", result.constant_weights, kFlagNames);
  read_variable("OPFORGE_BATCH_INVARIANT", result.batch_invariant, kFlagNames);
  return result;
}

Isa detect_isa() {
#if OPFORGE_HAS_X86
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
    return __builtin_cpu_supports("avx512bf16") ? Isa::avx512_bf16 : Isa::avx512;
  }
  // Every processor with both of these has F16C too.
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) return Isa::avx2;
#endif
  return Isa::baseline;
}

DeviceInfo describe_cpu() {
  static const Isa isa = detect_isa();
  DeviceInfo info{"cpu", Tier::cpu, isa};
#if defined(_OPENMP)
  info.num_units = omp_get_max_threads();
#endif
  return info;
}

}  // namespace

Settings& settings() {
  thread_local Settings current = settings_from_environment();
  return current;
}

DeviceInfo describe(Device device) {
  return device.type == DeviceType::cpu ? describe_cpu() : gpu::describe(device.index);
}

int num_gpus() { return gpu::count(); }

BuildInfo build_info() {
  BuildInfo info{OPFORGE_VERSION,
                 OPFORGE_COMPILER,
                 OPFORGE_CUDA_VERSION,
                 OPFORGE_CUDA_ARCHITECTURES,
                 {Tier::cpu}};
  if (OPFORGE_HAS_SIMT) info.tiers.push_back(Tier::simt);
  if (OPFORGE_HAS_SM80) info.tiers.push_back(Tier::sm80);
  if (OPFORGE_HAS_SM90) info.tiers.push_back(Tier::sm90);
  return info;
}

const char* name_of(DType dtype) { return kDTypeNames[static_cast<int>(dtype)]; }
const char* name_of(Tier tier) { return kTierNames[static_cast<int>(tier)]; }
const char* name_of(Isa isa) { return kIsaNames[static_cast<int>(isa)]; }
Tier parse_tier(std::string_view name) { return parse<Tier>("tier", name, kTierNames); }
Isa parse_isa(std::string_view name) { return parse<Isa>("isa", name, kIsaNames); }

}  // namespace opforge

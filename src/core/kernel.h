// Kernel selection: an operator lists its kernels best first, and the first that applies runs.
#pragma once

#include <type_traits>

#include "opforge/runtime.h"

namespace opforge {

/// What a kernel's launcher gets beside its parameters.
struct Launch {
  DeviceInfo device;  ///< With the thread's settings applied.
  void* stream = nullptr;
  bool constant_weights = false;  ///< They may be loaded before the PDL wait.
};

template <class Params>
struct Kernel {
  const char* name;  ///< In last_kernels(). Programs see it, so it outlives its launcher's name.
  Tier tier;
  void (*launch)(const Params&, const Launch&);  ///< Null if this build lacks the tier.
  bool (*accepts)(const Params&, const DeviceInfo&) = nullptr;  ///< Null accepts everything.
};

/// Adds to last_kernels().
void record_kernel(const char* name);

template <class Params>
bool can_run(const Kernel<Params>& kernel, const Params& params, const DeviceInfo& device) {
  const bool runs_here =
      kernel.tier <= device.tier && (kernel.tier == Tier::cpu) == (device.tier == Tier::cpu);
  return runs_here && kernel.launch && (!kernel.accepts || kernel.accepts(params, device));
}

/// The first that can run and that `pays`. The list must end in kernels for `simt` and `cpu` that
/// take everything.
template <class Entry, size_t kCount, class Params, class Pays>
const Entry& select_kernel(const Entry (&kernels)[kCount], const Params& params,
                           const DeviceInfo& device, Pays pays) {
  for (const Entry& kernel : kernels) {
    if (can_run(kernel, params, device) && pays(kernel)) return kernel;
  }
  throw DeviceError("this build has no kernel for the device");
}

template <class Entry, size_t kCount, class Params>
const Entry& select_kernel(const Entry (&kernels)[kCount], const Params& params,
                           const DeviceInfo& device) {
  return select_kernel(kernels, params, device, [](const Entry&) { return true; });
}

template <class Params>
void launch_kernel(const Kernel<Params>& kernel, const Params& params, const Launch& launch) {
  record_kernel(kernel.name);
  kernel.launch(params, launch);
}

template <class Params, size_t kCount>
void launch_best(const Kernel<Params> (&kernels)[kCount], const Params& params,
                 const Launch& launch) {
  launch_kernel(select_kernel(kernels, params, launch.device), params, launch);
}

using ErasedKernel = void (*)(const void* params, const Launch&);

/// It also goes on the thread's Tape, if one is recording.
void run_cpu_kernel(ErasedKernel kernel, const void* params, size_t size, const Launch& launch);

template <auto kBaseline, auto kAvx2, auto kAvx512, class Params>
void launch_for_isa(const Params& params, const Launch& launch) {
  static_assert(std::is_trivially_copyable_v<Params>);
  const ErasedKernel kernel = [](const void* erased, const Launch& own) {
    const Isa isa = own.device.isa;
    const auto for_isa = isa >= Isa::avx512 ? kAvx512 : isa == Isa::avx2 ? kAvx2 : kBaseline;
    for_isa(*static_cast<const Params*>(erased), own);
  };
  run_cpu_kernel(kernel, &params, sizeof(params), launch);
}

}  // namespace opforge

// clang-format off
/// Declares the two launchers that every operator has: name_simt, and name_cpu once per
/// instruction set.
#define OPFORGE_DECLARE_PORTABLE(name, Params)                            \
  namespace baseline { void name##_cpu(const Params&, const Launch&); }   \
  namespace avx2 { void name##_cpu(const Params&, const Launch&); }       \
  namespace avx512 { void name##_cpu(const Params&, const Launch&); }     \
  void name##_simt(const Params&, const Launch&)

// Each of these gives the tier and the launcher of a Kernel.
#if OPFORGE_HAS_X86
#define OPFORGE_CPU(f) Tier::cpu, launch_for_isa<baseline::f, avx2::f, avx512::f>
#else
#define OPFORGE_CPU(f) Tier::cpu, launch_for_isa<baseline::f, baseline::f, baseline::f>
#endif

#if OPFORGE_HAS_SIMT
#define OPFORGE_SIMT(f) Tier::simt, f
#else
#define OPFORGE_SIMT(f) Tier::simt, nullptr
#endif

#if OPFORGE_HAS_SM80
#define OPFORGE_SM80(f) Tier::sm80, f
#else
#define OPFORGE_SM80(f) Tier::sm80, nullptr
#endif

#if OPFORGE_HAS_SM90
#define OPFORGE_SM90(f) Tier::sm90, f
#else
#define OPFORGE_SM90(f) Tier::sm90, nullptr
#endif

/// The two kernels of OPFORGE_DECLARE_PORTABLE, as entries of a list.
#define OPFORGE_PORTABLE(name) \
  {#name "_simt", OPFORGE_SIMT(name##_simt)}, {#name "_cpu", OPFORGE_CPU(name##_cpu)}
// clang-format on

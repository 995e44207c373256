// opforge/runtime.h for the Python package. These operators are private to it.
#include "adapter.h"

namespace opforge::pytorch {
namespace {

using Strings = std::vector<std::string>;

std::tuple<std::string, std::string, bool, bool> get_settings() {
  const Settings& s = settings();
  return {name_of(s.max_tier), name_of(s.max_isa), s.debug, s.dependent_launch};
}

void set_settings(const std::string& tier, const std::string& isa, bool debug,
                  bool dependent_launch) {
  settings() = {parse_tier(tier), parse_isa(isa), debug, dependent_launch};
}

Strings kernels() { return {last_kernels().begin(), last_kernels().end()}; }

Strings operators() { return operator_names(); }

int64_t gpu_count() { return num_gpus(); }

/// Of a GPU, or of the CPU for a negative index.
std::tuple<std::string, std::string, std::string, int64_t, int64_t, int64_t> device(int64_t index) {
  const DeviceInfo d =
      describe(index < 0 ? Device{} : Device{DeviceType::cuda, static_cast<int>(index)});
  return {d.name, name_of(d.tier), name_of(d.isa), d.num_units, d.shared_bytes, d.l2_bytes};
}

std::tuple<std::string, std::string, std::string, std::string, Strings> build() {
  const BuildInfo b = build_info();
  Strings tiers;
  for (const Tier tier : b.tiers) tiers.emplace_back(name_of(tier));
  return {b.version, b.compiler, b.cuda_version, b.cuda_architectures, tiers};
}

}  // namespace

STABLE_TORCH_LIBRARY(_opforge, m) {
  m.def("get_settings() -> (str, str, bool, bool)");
  m.def("set_settings(str tier, str isa, bool debug, bool dependent_launch) -> ()");
  m.def("kernels() -> str[]");
  m.def("operators() -> str[]");
  m.def("gpu_count() -> int");
  m.def("device(int index) -> (str, str, str, int, int, int)");
  m.def("build() -> (str, str, str, str, str[])");
}

STABLE_TORCH_LIBRARY_IMPL(_opforge, CompositeExplicitAutograd, m) {
  m.impl("get_settings", TORCH_BOX(&get_settings));
  m.impl("set_settings", TORCH_BOX(&set_settings));
  m.impl("kernels", TORCH_BOX(&kernels));
  m.impl("operators", TORCH_BOX(&operators));
  m.impl("gpu_count", TORCH_BOX(&gpu_count));
  m.impl("device", TORCH_BOX(&device));
  m.impl("build", TORCH_BOX(&build));
}

}  // namespace opforge::pytorch

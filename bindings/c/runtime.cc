// opforge/runtime.h in C.
#include "opforge/runtime.h"

#include "adapter.h"

using namespace opforge;
using namespace opforge::c;

namespace {

template <class Make>
opforge_status give_text(const char** out, const char* signature, Make make) {
  thread_local std::string text;
  return guarded([&] {
    const char*& place = required(out, {signature, 0});
    text = make();
    place = text.c_str();
  });
}

}  // namespace

const char* opforge_last_kernel(size_t index) {
  return index < last_kernels().size() ? last_kernels()[index].data() : nullptr;
}

int opforge_num_gpus() { return num_gpus(); }

opforge_status opforge_describe(opforge_device device, opforge_device_info* info) {
  return guarded([&] {
    constexpr const char* kSignature = "describe(device, info)";
    const DeviceInfo d = describe(device_of(device, {kSignature, 0}));
    required(info, {kSignature, 1}) = {d.name,      name_of(d.tier), name_of(d.isa),
                                       d.num_units, d.shared_bytes,  d.l2_bytes};
  });
}

opforge_status opforge_describe_build(opforge_build_info* info) {
  return guarded([&] {
    static const BuildInfo build = build_info();
    static const std::string tiers = [] {
      std::string names;
      for (const Tier tier : build.tiers) (names += names.empty() ? "" : " ") += name_of(tier);
      return names;
    }();
    required(info, {"describe_build(info)", 0}) = {
        build.version, build.compiler, build.cuda_version, build.cuda_architectures, tiers.c_str()};
  });
}

opforge_status opforge_get_settings(opforge_settings* settings) {
  return guarded([&] {
    const Settings& s = opforge::settings();
    required(settings, {"get_settings(settings)", 0}) = {name_of(s.max_tier), name_of(s.max_isa),
                                                         s.debug, s.dependent_launch};
  });
}

opforge_status opforge_set_settings(const opforge_settings* settings) {
  return guarded([&] {
    constexpr const char* kSignature = "set_settings(settings, max_tier, max_isa)";
    const opforge_settings& s = required(settings, {kSignature, 0});
    Settings changed = opforge::settings();
    changed.max_tier = parse_tier(&required(s.max_tier, {kSignature, 1}));
    changed.max_isa = parse_isa(&required(s.max_isa, {kSignature, 2}));
    changed.debug = s.debug;
    changed.dependent_launch = s.dependent_launch;
    opforge::settings() = changed;
  });
}

opforge_status opforge_get_constant_weights(bool* promised) {
  return guarded([&] {
    required(promised, {"get_constant_weights(promised)", 0}) = settings().constant_weights;
  });
}

opforge_status opforge_set_constant_weights(bool promised) {
  return guarded([&] { settings().constant_weights = promised; });
}

opforge_status opforge_get_batch_invariant(bool* wanted) {
  return guarded(
      [&] { required(wanted, {"get_batch_invariant(wanted)", 0}) = settings().batch_invariant; });
}

opforge_status opforge_set_batch_invariant(bool wanted) {
  return guarded([&] { settings().batch_invariant = wanted; });
}

opforge_status opforge_last_plan(const char** plan) {
  return give_text(plan, "last_plan(plan)", last_plan);
}

opforge_status opforge_other_plans(const char** plans) {
  return give_text(plans, "other_plans(plans)", [] {
    std::string all;
    for (const std::string& plan : other_plans()) (all += all.empty() ? "" : " ") += plan;
    return all;
  });
}

opforge_status opforge_forced_plan(const char** plan) {
  return give_text(plan, "forced_plan(plan)", forced_plan);
}

opforge_status opforge_force_plan(const char* plan) {
  return guarded([&] { force_plan(&required(plan, {"force_plan(plan)", 0})); });
}

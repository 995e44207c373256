// The choices that make up a call's plan, which last_plan() shows and force_plan() overrules.
#pragma once

#include <functional>
#include <string>
#include <vector>

namespace opforge {

enum class Choice : uint8_t {
  gemm,
  norm_linear,
  moe,
  w13,
  w2,
  shared_w13,
  shared_w2,
  combine,
  attention,
  rope_attention,
  delta_rule,
  deltanet,
};

namespace detail {

/// The name of the option that was taken, and then those of all options.
using OptionNames = std::function<std::vector<std::string>()>;

/// Empty where the tuning rules decide.
const std::string& forced_option(Choice choice);
void record_choice(Choice choice, OptionNames names);
[[noreturn]] void refuse_forced_option(Choice choice, const std::vector<std::string>& names);

}  // namespace detail

inline bool is_forced(Choice choice) { return !detail::forced_option(choice).empty(); }

/// Starts the record of a call of `op`. An operator that is a part of another adds to that one's.
void begin_plan(const char* op, bool is_part);

/// Returns `preferred`, unless another option is forced. `list()` gives all that can run, each with
/// a name(). It outlives the call, and runs only if someone asks, so that a choice costs no time.
template <class Option, class List>
Option choose(Choice choice, Option preferred, List list) {
  const auto names_after = [list](std::vector<std::string> names) {
    for (const Option& option : list()) names.push_back(option.name());
    return names;
  };
  if (const std::string& forced = detail::forced_option(choice); !forced.empty()) {
    for (const Option& option : list()) {
      if (option.name() == forced) preferred = option;
    }
    if (preferred.name() != forced) detail::refuse_forced_option(choice, names_after({}));
  }
  detail::record_choice(choice, [=] { return names_after({preferred.name()}); });
  return preferred;
}

/// A way to run a call that the general way would do too. It suits only some batches, so under
/// batch invariance it pays only if it has the general way's bits.
struct Shortcut {
  const char* name;
  bool can_run, pays;
  bool has_same_bits = false;
};

bool takes_shortcut(Choice choice, Shortcut shortcut, const char* general);

}  // namespace opforge

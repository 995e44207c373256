#include "core/choice.h"

#include <algorithm>
#include <array>
#include <cstdlib>
#include <sstream>

#include "opforge/runtime.h"

namespace opforge {
namespace {

constexpr std::array kChoiceNames{"gemm",      "norm_linear",    "moe",        "w13",
                                  "w2",        "shared_w13",     "shared_w2",  "combine",
                                  "attention", "rope_attention", "delta_rule", "deltanet"};

template <class T>
using PerChoice = std::array<T, kChoiceNames.size()>;

thread_local const char* latest_op = "";
thread_local PerChoice<detail::OptionNames> latest_choices;

template <class Texts>
std::string joined(const Texts& texts, const char* separator) {
  std::string all;
  for (const auto& text : texts) (all += all.empty() ? "" : separator) += text;
  return all;
}

std::string entry(size_t choice, const std::string& option) {
  return kChoiceNames[choice] + ("=" + option);
}

PerChoice<std::string> parse_plan(const char* what, std::string_view plan) {
  PerChoice<std::string> options;
  std::istringstream words{std::string(plan)};
  for (std::string word; words >> word;) {
    const size_t end = std::min(word.find('='), word.size());
    const size_t choice = std::find(kChoiceNames.begin(), kChoiceNames.end(), word.substr(0, end)) -
                          kChoiceNames.begin();
    if (choice == options.size() || end + 1 >= word.size() || !options[choice].empty()) {
      throw InvalidArgument(std::string(what) +
                            " must have at most one CHOICE=OPTION for each of " +
                            joined(kChoiceNames, ", ") + ", got '" + word + "'");
    }
    options[choice] = word.substr(end + 1);
  }
  return options;
}

PerChoice<std::string>& forced_options() {
  thread_local PerChoice<std::string> options = [] {
    const char* plan = std::getenv("OPFORGE_PLAN");
    return parse_plan("OPFORGE_PLAN", plan ? plan : "");
  }();
  return options;
}

}  // namespace

const std::string& detail::forced_option(Choice choice) {
  return forced_options()[static_cast<size_t>(choice)];
}

void detail::record_choice(Choice choice, OptionNames names) {
  latest_choices[static_cast<size_t>(choice)] = std::move(names);
}

void detail::refuse_forced_option(Choice choice, const std::vector<std::string>& names) {
  throw InvalidArgument(std::string(latest_op) + ": the forced plan's " +
                        kChoiceNames[static_cast<size_t>(choice)] + " must be one of " +
                        joined(names, ", ") + ", got '" + forced_option(choice) + "'");
}

void begin_plan(const char* op, bool is_part) {
  latest_op = op;
  if (!is_part) latest_choices = {};
}

bool takes_shortcut(Choice choice, Shortcut shortcut, const char* general) {
  struct Way {
    const char* text;
    std::string name() const { return text; }
  };
  const bool is_allowed = shortcut.has_same_bits || !settings().batch_invariant;
  const Way preferred{shortcut.can_run && shortcut.pays && is_allowed ? shortcut.name : general};
  const auto list = [=] {
    return shortcut.can_run ? std::vector<Way>{{shortcut.name}, {general}}
                            : std::vector<Way>{{general}};
  };
  return choose(choice, preferred, list).text == shortcut.name;
}

std::string last_plan() {
  std::vector<std::string> entries;
  for (size_t i = 0; i < latest_choices.size(); ++i) {
    if (latest_choices[i]) entries.push_back(entry(i, latest_choices[i]().front()));
  }
  return joined(entries, " ");
}

std::vector<std::string> other_plans() {
  std::vector<std::string> plans;
  for (size_t i = 0; i < latest_choices.size(); ++i) {
    if (!latest_choices[i]) continue;
    const std::vector<std::string> names = latest_choices[i]();
    for (const std::string& name : names) {
      if (name != names.front()) plans.push_back(entry(i, name));
    }
  }
  return plans;
}

void force_plan(std::string_view plan) { forced_options() = parse_plan("plan", plan); }

std::string forced_plan() {
  std::vector<std::string> entries;
  for (size_t i = 0; i < kChoiceNames.size(); ++i) {
    if (!forced_options()[i].empty()) entries.push_back(entry(i, forced_options()[i]));
  }
  return joined(entries, " ");
}

}  // namespace opforge

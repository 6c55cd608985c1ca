// What all parts of the stand-in share: how a broken rule is reported, and the settings.
#pragma once

#include <cstdint>
#include <stdexcept>
#include <string>

namespace standin {

class Violation : public std::logic_error {
 public:
  using std::logic_error::logic_error;
};

// Ends the process. An error code could be dropped, and a GPU would not report most of these at all.
[[noreturn]] void violation(const std::string& rule);

inline void require(bool condition, const char* rule) {
  if (!condition) violation(rule);
}

// For the stand-in's own tests: violation() throws Violation instead.
bool& violations_throw();

std::string setting(const char* variable, const std::string& otherwise = "");

// The seeded sequence. Drawn from only as work is issued, so that timing cannot change it.
std::uint64_t next_random();

// The one copy of a part's state. It is never destroyed, because a background thread may outlive main().
template <class State>
State& the() {
  static State* const state = new State();  // NOLINT(*-non-const-global-variables)
  return *state;
}

}  // namespace standin

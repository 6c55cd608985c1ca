#include "tests/standin/rules.h"

#include <cstdio>
#include <cstdlib>
#include <random>

namespace standin {

bool& violations_throw() {
  static bool throws = false;
  return throws;
}

void violation(const std::string& rule) {
  if (violations_throw()) throw Violation(rule);
  std::fflush(stdout);
  std::fprintf(stderr, "stand-in: %s\n", rule.c_str());
  std::abort();
}

std::string setting(const char* variable, const std::string& otherwise) {
  const char* value = std::getenv(variable);
  return value == nullptr ? otherwise : value;
}

std::uint64_t next_random() {
  static std::mt19937_64 sequence(std::stoull(setting("SHARDBENCH_STANDIN_SEED", "1")));
  return sequence();
}

}  // namespace standin

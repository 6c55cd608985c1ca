// The terminal's view of the results. It reads only what the result file holds.
#pragma once

#include <string>

#include "bench/json.h"

namespace shardbench {

void print_error(const std::string& message);
void print_note(const std::string& message);

void print_heading(const Json& run);
void print_info(const Json& run);
// `previous` decides whether a new table starts.
void print_result(const Json& result, const Json& previous);
void print_summary(const Json& document);

}  // namespace shardbench

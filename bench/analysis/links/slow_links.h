// The single routes that no slow rank or uplink explains.
#pragma once

#include "bench/analysis/links/standards.h"

namespace shardbench {

void name_slow_links(Inquiry& inquiry, const Standards& standards);

// Holds every route to the user's threshold. If they reach it, notes those that are far slower than others.
void judge_slowest_links(Inquiry& inquiry, const Standards& standards);

}  // namespace shardbench

// A slow rank makes all its partners look bad. So a rank is named only if even its best route is slow, and
// stays slow with partners that are fast with others.
#pragma once

#include "bench/analysis/links/standards.h"

namespace shardbench {

void name_slow_ranks(Inquiry& inquiry, const Standards& standards);

}  // namespace shardbench

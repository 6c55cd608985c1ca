// Ranks that are fast among themselves and slow with the others. The fault is above them, so none is `bad`.
#pragma once

#include "bench/analysis/links/standards.h"

namespace shardbench {

// Those whose way out is slow even while nobody else sends.
void name_slow_uplinks(Inquiry& inquiry, const Standards& standards);

// Those whose way out is too narrow for them all, unlike the others'. `loaded`
// has the speeds of the full rounds.
void name_narrow_uplinks(Inquiry& inquiry, const Standards& standards, const RouteTable<double>& loaded);

}  // namespace shardbench

#pragma once

#include "bench/analysis/links/inquiry.h"

namespace shardbench {

// Routes that the full rounds themselves have slowed are measured again, with fewer at once. Of a sample only
// some rounds are repeated, and the other slow routes are forgotten.
void relieve_congestion(Inquiry& inquiry);

}  // namespace shardbench

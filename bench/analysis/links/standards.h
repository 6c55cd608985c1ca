// What healthy routes reach, going by the ranks' best ones. A rank's best route is its least noisy figure,
// and depends on no partner.
#pragma once

#include "bench/analysis/links/inquiry.h"

namespace shardbench {

// The upper quartile's.
MeasuredRoute healthy_route(const std::vector<MeasuredRoute>& routes);

class Standards {
 public:
  // The inquiry must have an open route.
  explicit Standards(const Inquiry& inquiry);

  // From all ranks, with the wide share.
  const Standard& overall() const { return overall_; }
  // Or from those of its rail, with a share that follows their spread, if that asks for more.
  const Standard& of_rank(int rank) const { return by_rail_[map_->rail_of(rank)]; }
  // The widest tolerance that the spread of a rail has asked for, or 0.
  double widest_tolerance() const { return widest_tolerance_; }
  // The least for this route, however far its ends are apart. Its speed is 0 if any may be by design.
  Standard of_route(const Direction& route) const;

 private:
  Standard promised(const Direction& route) const;

  const RouteMap* map_;
  RouteRules rules_;
  Standard overall_;
  std::vector<Standard> by_rail_;
  double widest_tolerance_ = 0;
};

}  // namespace shardbench

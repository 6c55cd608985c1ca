#pragma once

#include <algorithm>

#include "bench/analysis/links/routes.h"

namespace shardbench {

// A value for each route that has been measured.
template <class T>
class RouteTable {
 public:
  explicit RouteTable(int ranks) : rows_(ranks) {}

  T& operator[](const Direction& route) {
    Row& row = rows_[route.from];
    const auto place = std::ranges::lower_bound(row, route.to, {}, &Cell::first);
    return (place != row.end() && place->first == route.to ? place : row.emplace(place, route.to, T()))
        ->second;
  }

  // Null if there is none.
  const T* find(const Direction& route) const {
    const Row& row = rows_[route.from];
    const auto place = std::ranges::lower_bound(row, route.to, {}, &Cell::first);
    return place != row.end() && place->first == route.to ? &place->second : nullptr;
  }

  void erase(const Direction& route) {
    std::erase_if(rows_[route.from], [&](const Cell& cell) { return cell.first == route.to; });
  }

  // Calls visit(route, value), by sender and then by receiver.
  template <class Visit>
  void for_each(const Visit& visit) const {
    for (int from = 0; from < std::ssize(rows_); ++from) {
      for (const auto& [to, value] : rows_[from]) visit(Direction{from, to}, value);
    }
  }

 private:
  using Cell = std::pair<int, T>;  // by receiver
  using Row = std::vector<Cell>;

  std::vector<Row> rows_;
};

}  // namespace shardbench

#pragma once

#include "kernels/backend.h"
#include "runtime/control.h"

namespace shardbench::test {

// What the tests run on. main() chooses the backend, and no test depends on the choice.
struct Machine {
  Control& control;
  Backend& backend;
  Placement placement;
};

Machine& machine();

}  // namespace shardbench::test

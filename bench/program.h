#pragma once

namespace shardbench {

// `stand_in` says that the program is linked against the tests' stand-in for the GPU libraries.
int run_program(int argc, char** argv, bool stand_in = false);

}  // namespace shardbench

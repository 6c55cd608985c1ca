#include "bench/program.h"

int main(int argc, char** argv) { return shardbench::run_program(argc, argv, /*stand_in=*/true); }

shardbench_library(shardbench_bench
  SOURCES accounting.cpp collectives.cpp estimate.cpp files.cpp jobs.cpp junit.cpp options.cpp print.cpp
          program.cpp python.cpp recording.cpp results.cpp schedule.cpp session.cpp step.cpp suite.cpp text.cpp
          verify/cases.cpp verify/dump.cpp verify/judge.cpp verify/snapshot.cpp verify/trial.cpp
          verify/verify.cpp
  PUBLIC shardbench_patterns shardbench_reference nlohmann_json::nlohmann_json
  PRIVATE CLI11::CLI11)
target_compile_definitions(shardbench_bench PRIVATE SHARDBENCH_VERSION="${PROJECT_VERSION}")

add_executable(shardbench main.cpp)
target_link_libraries(shardbench PRIVATE shardbench_bench shardbench_gpu)
set_target_properties(shardbench PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})

# The program looks for the reports package here.
file(MAKE_DIRECTORY ${PROJECT_BINARY_DIR}/share/shardbench)
file(CREATE_LINK ${PROJECT_SOURCE_DIR}/reports ${PROJECT_BINARY_DIR}/share/shardbench/reports SYMBOLIC)

#include <fmt/core.h>

#include "bench/results.h"

namespace shardbench {
namespace {

std::string escaped(const Json& value) {
  std::string text;
  // The round trip repairs invalid UTF-8, which would make the whole file unreadable.
  for (const char letter : Json::parse(to_text(value)).get<std::string>()) {
    if (std::string_view("<>&\"\n").find(letter) != std::string_view::npos) {
      text += fmt::format("&#{};", static_cast<int>(letter));
    } else {
      text += static_cast<unsigned char>(letter) < ' ' ? ' ' : letter;
    }
  }
  return text;
}

}  // namespace

std::string to_junit(const Json& document) {
  const Json& run = document["run"];
  Json cases = document["results"];
  // Without this case, a CI system would show a run that was cut off as green.
  if (run["completed"] == false || run.contains("error")) {
    cases.push_back({{"kind", "run"},
                     {"name", "the run completes"},
                     {"status", "error"},
                     {"reason", run.value("error", "the run did not finish")}});
  }
  const std::map<std::string, std::string> elements{
      {"fail", "failure"}, {"slow", "failure"}, {"error", "error"}, {"skip", "skipped"}};
  std::map<std::string, int> counts;
  std::string body;
  for (const Json& result : cases) {
    body += fmt::format(R"(    <testcase classname="{}" name="{}")", escaped(result["kind"]),
                        escaped(result["name"]));
    const auto element = elements.find(result["status"]);
    if (element == elements.end()) {
      body += "/>\n";
      continue;
    }
    ++counts[element->second];
    body += fmt::format("><{} message=\"{}\"/></testcase>\n", element->second,
                        escaped(result.value("reason", "")));
  }
  const std::string label = run["label"];
  return fmt::format(
      "<?xml version=\"1.0\" encoding=\"UTF-8\"?>\n<testsuites>\n"
      "  <testsuite name=\"{}\" tests=\"{}\" failures=\"{}\" errors=\"{}\" skipped=\"{}\">\n{}  "
      "</testsuite>\n</testsuites>\n",
      escaped(label.empty() ? "shardbench" : label), cases.size(), counts["failure"], counts["error"],
      counts["skipped"], body);
}

}  // namespace shardbench

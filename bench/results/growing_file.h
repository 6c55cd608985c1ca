// Keeps a long file up to date, at a cost that follows what is new.
#pragma once

#include <filesystem>
#include <optional>
#include <string>

namespace shardbench {

// Spaces may follow the head, once its length has changed. The body only grows, and the tail stays.
struct GrowingText {
  std::string head, body, tail;

  std::string whole() const { return head + body + tail; }
};

// A write can be cut short, so the file is never changed under its name. It has a hidden twin, which is
// brought up to date and then trades places with it.
class GrowingFile {
 public:
  explicit GrowingFile(const std::filesystem::path& path);
  ~GrowingFile();
  GrowingFile(const GrowingFile&) = delete;
  GrowingFile& operator=(const GrowingFile&) = delete;

  // Throws a UsageError that names the path, and leaves the file as it was.
  void save(const GrowingText& text);

 private:
  struct Copy {
    std::string head;  // with its spaces
    size_t body = 0;
    std::uintmax_t size = 0;
    std::filesystem::file_time_type time;
  };

  bool is_untouched(const Copy& twin) const;
  Copy take_twin(const GrowingText& text);
  std::error_code update_twin(Copy& twin, const GrowingText& text) const;

  std::filesystem::path path_, target_, twin_path_;
  std::optional<Copy> shown_, hidden_;
  bool has_leases_ = false;
};

}  // namespace shardbench

#pragma once

#include <filesystem>
#include <functional>
#include <ostream>
#include <string_view>

namespace shardbench {

// A reader sees the old file or the new one, never a part. Devices and pipes are written directly.
// All of these throw a UsageError that names the path.
void replace_file(const std::filesystem::path& path, const std::function<void(std::ostream&)>& write);
void replace_file(const std::filesystem::path& path, std::string_view content);
void check_writable(const std::filesystem::path& path);
void make_writable_folder(const std::filesystem::path& path);

// Through symbolic links, so that the link stays and its target is replaced.
std::filesystem::path target_of(const std::filesystem::path& path);
// A name of this process's own.
std::filesystem::path temporary_beside(const std::filesystem::path& path);
[[noreturn]] void cannot_write(const std::filesystem::path& path, const std::string& reason);

// Removes a file, or empties it where its folder cannot be written. Neither needs free space.
void discard_file(const std::filesystem::path& path);

// Keeps other processes from taking the same output. Throws a UsageError if one has it.
class OutputLock {
 public:
  explicit OutputLock(const std::filesystem::path& output);
  ~OutputLock();
  OutputLock(const OutputLock&) = delete;
  OutputLock& operator=(const OutputLock&) = delete;

 private:
  std::filesystem::path path_;
  int descriptor_ = -1;
};

// True for /dev/stdout, a pipe and the like, which cannot be written over and over.
bool is_stream(const std::filesystem::path& path);

}  // namespace shardbench

#include "bench/results/files.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>
#include <fstream>

#include "runtime/error.h"

namespace shardbench {

namespace fs = std::filesystem;

fs::path target_of(const fs::path& path) {
  std::error_code error;
  if (fs::is_directory(path, error)) throw UsageError("cannot write {}: it is a folder", path.string());
  const fs::path target = fs::weakly_canonical(path, error);
  return error ? path : target;
}

fs::path temporary_beside(const fs::path& path) {
  return path.parent_path() / fmt::format(".shardbench-{}.tmp", getpid());
}

void cannot_write(const fs::path& path, const std::string& reason) {
  throw UsageError("cannot write {}: {}", path.string(), reason);
}

bool is_stream(const fs::path& path) {
  std::error_code absent;
  return fs::is_other(path, absent) || path == "/dev/stdout" || path == "/dev/stderr";
}

void replace_file(const fs::path& path, const std::function<void(std::ostream&)>& write) {
  const bool direct = is_stream(path);
  const fs::path target = direct ? path : target_of(path);
  const fs::path written = direct ? path : temporary_beside(target);
  std::ofstream out(written, std::ios::binary | (direct ? std::ios::app : std::ios::trunc));
  std::error_code ignored;
  if (const fs::file_status older = fs::status(target, ignored); !direct && fs::exists(older))
    fs::permissions(written, older.permissions(), ignored);
  if (out) write(out);
  out.close();
  std::error_code error = out ? std::error_code() : std::error_code(errno, std::generic_category());
  if (!error && !direct) fs::rename(written, target, error);
  if (!error) return;
  if (!direct) fs::remove(written, ignored);
  cannot_write(path, error.message());
}

void replace_file(const fs::path& path, std::string_view content) {
  replace_file(path, [&](std::ostream& out) { out << content; });
}

void check_writable(const fs::path& path) {
  if (is_stream(path)) return;
  const fs::path probe = temporary_beside(target_of(path));
  if (!std::ofstream(probe)) cannot_write(path, std::strerror(errno));
  fs::remove(probe);
}

void discard_file(const fs::path& path) {
  std::error_code error;
  if (is_stream(path) || !fs::is_regular_file(path, error)) return;
  if (!fs::remove(target_of(path), error)) fs::resize_file(path, 0, error);
}

// The output itself is replaced over and over, so the lock is on a file beside it. Where none can be made or
// locked, the run goes on without: the output's own errors are the ones to report.
OutputLock::OutputLock(const fs::path& output) {
  const fs::path target = target_of(output);
  path_ = target.parent_path() / ("." + target.filename().string() + ".lock");
  while ((descriptor_ = open(path_.c_str(), O_RDWR | O_CREAT | O_CLOEXEC | O_NOFOLLOW, 0666)) >= 0) {
    const bool taken = flock(descriptor_, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK;
    struct stat held {};
    if (!taken && (fstat(descriptor_, &held) != 0 || held.st_nlink > 0)) return;
    close(descriptor_);  // or else its last holder has just removed it
    if (taken) cannot_write(output, "another run of shardbench is writing it");
  }
}

OutputLock::~OutputLock() {
  if (descriptor_ < 0) return;
  unlink(path_.c_str());
  close(descriptor_);
}

void make_writable_folder(const fs::path& path) {
  std::error_code error;
  fs::create_directories(path, error);
  if (error) throw UsageError("cannot make the folder {}: {}", path.string(), error.message());
  const fs::path probe = temporary_beside(path / "file");
  if (!std::ofstream(probe)) cannot_write(path, std::strerror(errno));
  fs::remove(probe);
}

}  // namespace shardbench

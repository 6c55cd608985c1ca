#include "bench/results/growing_file.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <csignal>
#include <fstream>
#include <utility>

#include "bench/results/files.h"

namespace shardbench {
namespace {

std::string padded(std::string head, size_t size) {
  head.resize(size, ' ');
  return head;
}

// Linux grants a write lease only while nobody else has the file open. Network file systems grant none.
bool can_lease(const std::filesystem::path& path) {
  const int file = open(path.c_str(), O_RDONLY | O_CLOEXEC);
  if (file < 0) return false;
  fcntl(file, F_SETSIG, SIGURG);  // which is ignored, unlike the SIGIO that a broken lease would send
  const bool granted = fcntl(file, F_SETLEASE, F_WRLCK) == 0;
  close(file);
  return granted;
}

bool holds(const std::string& padded_head, const std::string& head) {
  return padded_head.starts_with(head) &&
         padded_head.find_first_not_of(' ', head.size()) == std::string::npos;
}

}  // namespace

GrowingFile::GrowingFile(const std::filesystem::path& path)
    : path_(path),
      target_(target_of(path)),
      twin_path_(target_.parent_path() / ("." + target_.filename().string() + ".next")) {}

GrowingFile::~GrowingFile() {
  std::error_code ignored;
  std::filesystem::remove(twin_path_, ignored);
}

// While it had the file's name, somebody may have changed it, linked it to keep it, or begun to read it.
bool GrowingFile::is_untouched(const Copy& twin) const {
  std::error_code error;
  return std::filesystem::hard_link_count(twin_path_, error) == 1 &&
         std::filesystem::file_size(twin_path_, error) == twin.size &&
         std::filesystem::last_write_time(twin_path_, error) == twin.time &&
         (!has_leases_ || can_lease(twin_path_));
}

// A head that has outgrown its place gets room to spare, so that the body seldom has to move.
GrowingFile::Copy GrowingFile::take_twin(const GrowingText& text) {
  std::optional<Copy> twin = std::exchange(hidden_, std::nullopt);
  if (twin && text.head.size() <= twin->head.size() && is_untouched(*twin)) return *std::move(twin);
  size_t room = shown_ ? shown_->head.size() : text.head.size();
  if (room < text.head.size()) room = text.head.size() * 5 / 4;
  std::error_code ignored;
  std::filesystem::remove(twin_path_, ignored);
  return {std::string(room, '\0')};
}

std::error_code GrowingFile::update_twin(Copy& twin, const GrowingText& text) const {
  std::ofstream out(twin_path_, std::ios::binary | (twin.size == 0 ? std::ios::trunc : std::ios::in));
  std::error_code error;
  if (const auto older = std::filesystem::status(target_, error); std::filesystem::exists(older))
    std::filesystem::permissions(twin_path_, older.permissions(), error);
  if (!holds(twin.head, text.head)) {
    std::string head = padded(text.head, twin.head.size());
    const auto first = std::ranges::mismatch(head, twin.head).in1;
    const auto last = std::mismatch(head.rbegin(), head.rend(), twin.head.rbegin()).first.base();
    out.seekp(first - head.begin()) << std::string_view(first, last);
    twin.head = std::move(head);
  }
  out.seekp(static_cast<std::streamoff>(twin.head.size() + twin.body))
      << std::string_view(text.body).substr(twin.body) << text.tail;
  out.close();
  if (!out) return {errno, std::generic_category()};
  twin.body = text.body.size();
  twin.size = twin.head.size() + twin.body + text.tail.size();
  twin.time = std::filesystem::last_write_time(twin_path_, error);
  return error;
}

void GrowingFile::save(const GrowingText& text) {
  if (shown_ && shown_->body == text.body.size() && holds(shown_->head, text.head)) return;
  Copy twin = take_twin(text);
  std::error_code error = update_twin(twin, text);
  if (!shown_) has_leases_ = can_lease(twin_path_);
  // A file that cannot be kept by this name is no twin, and the next save writes everything.
  const std::filesystem::path kept = temporary_beside(target_);
  std::error_code ignored;
  if (!error) {
    if (shown_) std::filesystem::create_hard_link(target_, kept, ignored);
    std::filesystem::rename(twin_path_, target_, error);
  }
  if (error) {
    for (const std::filesystem::path& each : {kept, twin_path_}) std::filesystem::remove(each, ignored);
    cannot_write(path_, error.message());
  }
  std::filesystem::rename(kept, twin_path_, ignored);
  hidden_ = std::exchange(shown_, std::move(twin));
}

}  // namespace shardbench

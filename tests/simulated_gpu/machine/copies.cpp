// The driver's copies, which happen as late as CUDA would allow.
#include <sys/mman.h>
#include <unistd.h>

#include <cstring>
#include <string_view>

#include "machine.h"

namespace simgpu {
namespace {

const char* name_of(const Copy& copy) { return copy.is_upload ? "upload" : "download"; }

uint64_t hash_of(Span span) { return std::hash<std::string_view>{}({span.begin, span.size()}); }

// Turns what would be a crash of the whole test run into a violation.
bool host_is_mapped(const Copy& copy) {
  char* page = copy.host.begin - reinterpret_cast<uintptr_t>(copy.host.begin) % getpagesize();
  if (msync(page, copy.host.end - page, MS_ASYNC) == 0) return true;
  report_violation(std::string("host memory was unmapped under an unfinished ") + name_of(copy));
  return false;
}

// An upload sees the downloads before it, although the host does not see them yet.
void apply_held_back_downloads(const Copy& upload) {
  for (const Copy& earlier : machine().copies) {
    if (&earlier == &upload) return;
    if (!earlier.held_back || !earlier.host.overlaps(upload.host)) continue;
    const Span both{std::max(earlier.host.begin, upload.host.begin), std::min(earlier.host.end, upload.host.end)};
    std::memcpy(upload.device.begin + (both.begin - upload.host.begin),
                earlier.held_back->span.begin + (both.begin - earlier.host.begin), both.size());
  }
}

void finish(Copy& copy) {
  if (!host_is_mapped(copy) || !has_contents(copy.host.size())) return;
  if (!copy.is_upload) {
    std::memcpy(copy.host.begin, copy.held_back ? copy.held_back->span.begin : copy.device.begin, copy.host.size());
    return;
  }
  land(copy);
  // Checked now rather than on landing: only the host's own wait tells it that the bytes are free to change.
  if (copy.source_hash && *copy.source_hash != hash_of(copy.host)) {
    report_violation("race: host bytes changed before the host had waited for their upload");
  }
}

void check_host_side(Copy& copy, const Clock& clock) {
  for (Copy& earlier : machine().copies) {
    if ((earlier.is_upload && copy.is_upload) || !earlier.host.overlaps(copy.host)) continue;
    if (!clock.covers(earlier.stamp)) {
      report_violation(std::string("race: ") + name_of(copy) + " is not ordered after the " + name_of(earlier) +
                       " that uses the same host bytes");
    }
    // An earlier download changes an upload's source by right.
    copy.source_hash.reset();
  }
}

}  // namespace

void enqueue_copy(Stream& stream, bool is_upload, Span host, Span device, bool is_pageable) {
  Machine& m = machine();
  if (m.copies.size() == kQueueLength) host_waits_for(Clock(m.copies.front().clock), kFullQueue);

  const Stamp stamp = advance(stream);
  time_copy(stream, is_upload, host.size(), is_pageable);
  Copy copy{is_upload, host, device, stamp, stream.clock};
  if (!host_is_mapped(copy)) return;
  if (is_upload && has_contents(host.size())) copy.source_hash = hash_of(host);
  check_host_side(copy, stream.clock);

  Block& block = *block_holding(device);
  if (!stream.clock.covers(block.usable_after)) {
    report_violation(std::string("race: ") + name_of(copy) +
                     " on a new allocation is not ordered after the work on the memory freed before it");
  }
  check_and_remember(block, stream.clock, {{device, is_upload}, stamp, true, name_of(copy)});

  (is_upload ? m.totals.uploaded_bytes : m.totals.downloaded_bytes) += host.size();
  m.copies.push_back(std::move(copy));
}

void land(Copy& copy) {
  if (copy.landed) return;
  copy.landed = true;
  if (!has_contents(copy.host.size())) return;
  if (!copy.is_upload) {
    copy.held_back = std::make_unique<Mapping>(copy.device.size());
    std::memcpy(copy.held_back->span.begin, copy.device.begin, copy.device.size());
  } else if (host_is_mapped(copy)) {
    std::memcpy(copy.device.begin, copy.host.begin, copy.host.size());
    apply_held_back_downloads(copy);
  }
}

void land_copies_before(const Clock& clock) {
  for (Copy& copy : machine().copies) {
    if (clock.covers(copy.stamp)) land(copy);
  }
}

void finish_copies_before(const Clock& clock) {
  auto& copies = machine().copies;
  for (auto copy = copies.begin(); copy != copies.end();) {
    if (clock.covers(copy->stamp)) {
      finish(*copy);
      copy = copies.erase(copy);
    } else {
      ++copy;
    }
  }
}

}  // namespace simgpu

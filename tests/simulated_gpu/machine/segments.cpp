// Where blocks lie: segments from the device, which are split to the best fit and merged again.
#include <cstring>

#include "machine.h"

namespace simgpu {
namespace {

// torch's sizes, from c10/core/AllocatorConfig.h.
constexpr size_t kMiB = 1 << 20;
constexpr size_t kLargestSmallBlock = kMiB, kSmallSegment = 2 * kMiB;
constexpr size_t kLeastOwnSegment = 10 * kMiB, kSharedSegment = 20 * kMiB, kSegmentStep = 2 * kMiB;

bool has_fragments() { return machine().allocator_scale > 0; }

size_t scaled(size_t nbytes) { return nbytes / std::max<int64_t>(machine().allocator_scale, 1); }

bool is_small(size_t nbytes) { return nbytes <= scaled(kLargestSmallBlock); }

Gap gap_of(Segment& segment, Span span) {
  return {segment.pool, segment.is_small, segment.owner, span.size(), segment.serial, span.begin};
}

void count_fragment(Segment& segment, Span span, void (ByPool::*change)(bool, int64_t)) {
  if (span.size() == segment.memory.span.size()) return;
  Statistics& statistics = device_of(segment).statistics;
  (statistics.inactive_split.*change)(segment.is_small, 1);
  (statistics.inactive_split_bytes.*change)(segment.is_small, span.size());
}

void open_gap(Segment& segment, Span span) {
  segment.gaps.emplace(span.begin, span.end);
  device_of(segment).gaps.insert(gap_of(segment, span));
  count_fragment(segment, span, &ByPool::add);
}

void close_gap(Segment& segment, Span span) {
  segment.gaps.erase(span.begin);
  device_of(segment).gaps.erase(gap_of(segment, span));
  count_fragment(segment, span, &ByPool::remove);
}

void count_segment(Segment& segment, void (ByPool::*change)(bool, int64_t)) {
  Device& device = device_of(segment);
  const int64_t nbytes = segment.memory.span.size();
  (device.statistics.segment.*change)(segment.is_small, 1);
  (device.statistics.reserved_bytes.*change)(segment.is_small, nbytes);
  if (segment.pool != kDefaultPool) (device.pools.at(segment.pool).reserved_bytes.*change)(segment.is_small, nbytes);
}

// A rest that is too small for the segment's kind of block goes with the block.
Block cut(Segment& segment, Span span, size_t nbytes) {
  const size_t rest = span.size() - nbytes;
  const bool may_split = segment.pool == kDefaultPool || !device_of(segment).pools.at(segment.pool).no_split;
  if (may_split && (segment.is_small ? rest >= kGranuleBytes : !is_small(rest))) {
    open_gap(segment, {span.begin + nbytes, span.end});
    span.end = span.begin + nbytes;
  }
  return {span, &segment};
}

}  // namespace

// All ones is a NaN in every floating-point type.
void scribble(Span span) {
  if (has_contents(span.size())) std::memset(span.begin, 0xff, span.size());
}

Device& device_of(const Segment& segment) { return machine().devices[segment.device]; }

size_t segment_bytes_for(size_t nbytes) {
  if (!has_fragments()) return nbytes;
  if (is_small(nbytes)) return scaled(kSmallSegment);
  if (nbytes < scaled(kLeastOwnSegment)) return scaled(kSharedSegment);
  const size_t step = scaled(kSegmentStep);
  return (nbytes + step - 1) / step * step;
}

std::optional<Block> take_cached(Stream& stream, PoolId pool, size_t nbytes) {
  Device& device = machine().devices[stream.device];
  const Gap wanted{pool, is_small(nbytes), &stream, nbytes};
  const auto best = device.gaps.lower_bound(wanted);
  if (best == device.gaps.end() || best->pool != pool || best->is_small != wanted.is_small || best->owner != &stream ||
      (!has_fragments() && best->nbytes != nbytes)) {
    return std::nullopt;
  }
  Segment& segment = device.segments.at(best->segment_serial);
  const Span span{best->begin, best->begin + best->nbytes};
  close_gap(segment, span);
  return cut(segment, span, nbytes);
}

std::optional<Block> take_new(Stream& stream, PoolId pool, size_t nbytes) {
  Machine& m = machine();
  Device& device = m.devices[stream.device];
  const int64_t size = segment_bytes_for(nbytes);
  if (size > device.free_bytes() || device.reserved_bytes() + size > device.memory_fraction * device.capacity_bytes) {
    return std::nullopt;
  }
  const uint64_t serial = ++m.last_segment_serial;
  Segment& segment =
      device.segments.try_emplace(serial, size, serial, stream.device, &stream, pool, is_small(nbytes)).first->second;
  scribble(segment.memory.span);
  count_segment(segment, &ByPool::add);
  ++device.statistics.num_device_alloc;
  spend(m.rates.segment_seconds);
  return cut(segment, segment.memory.span, nbytes);
}

void give_back(Segment& segment, Span span) {
  if (const auto after = segment.gaps.find(span.end); after != segment.gaps.end()) {
    span.end = after->second;
    close_gap(segment, {after->first, after->second});
  }
  if (auto before = segment.gaps.lower_bound(span.begin);
      before != segment.gaps.begin() && (--before)->second == span.begin) {
    span.begin = before->first;
    close_gap(segment, {before->first, before->second});
  }
  open_gap(segment, span);
}

void release_segments(Device& device, std::optional<PoolId> only) {
  for (auto entry = device.segments.begin(); entry != device.segments.end();) {
    Segment& segment = entry->second;
    const Span whole = segment.memory.span;
    const bool is_idle = segment.gaps.contains(whole.begin) && segment.gaps.at(whole.begin) == whole.end;
    const bool is_held = segment.pool != kDefaultPool && device.pools.at(segment.pool).holders > 0;
    if (!is_idle || is_held || only.value_or(segment.pool) != segment.pool) {
      ++entry;
      continue;
    }
    // cudaFree waits for the whole device. No program may count on that for its order, so only time passes.
    wait_until(all_work_on(segment.device).seconds, "cudaFree");
    spend(machine().rates.segment_seconds);
    close_gap(segment, whole);
    count_segment(segment, &ByPool::remove);
    ++device.statistics.num_device_free;
    entry = device.segments.erase(entry);
  }
}

}  // namespace simgpu

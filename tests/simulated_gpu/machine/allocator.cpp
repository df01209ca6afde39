// Device memory: blocks that torch's caching allocator hands out, and the rules for their reuse.
//
// Note: reuse is stream-ordered
// torch hands freed memory out again at once, trusting the order of the stream that allocated it. Any allocation
// may reuse any memory freed before it. Programs are held to that rule wherever their blocks happen to lie, so
// that no race hides behind lucky sizes:
//  - memory is freed only once its stream is ordered after every copy on it, or `record_stream` has named theirs;
//  - a copy on a new allocation is ordered after the last uses of all the memory freed before it.
#include "machine.h"

namespace simgpu {
namespace {

void settle_uses(Block& block) {
  Stream& stream = *block.segment->owner;
  land_copies_before(catch_up(stream));
  for (const Use& use : block.uses) {
    if (use.is_copy && !stream.clock.covers(use.stamp)) {
      report_violation("race: device memory was freed, for reuse or release, under an unfinished " + use.name);
    } else {
      stream.freed.join(use.stamp);
    }
  }
  block.uses.clear();
  // Even a racing copy must not outlive the mapping.
  for (Copy& copy : machine().copies) {
    if (copy.device.overlaps(block.span)) land(copy);
  }
}

void recycle(Block& block) {
  settle_uses(block);
  scribble(block.span);
  device_of(*block.segment).statistics.active_bytes.remove(block.segment->is_small, block.span.size());
  give_back(*block.segment, block.span);
}

// Blocks that other streams used come back once the allocator has seen those streams pass their freeing.
void recycle_retired(Device& device, bool waits) {
  device.retired.remove_if([&](Block& block) {
    if (!waits && !has_passed(block.reusable_after)) return false;
    host_waits_for(block.reusable_after, "record_stream");
    recycle(block);
    return true;
  });
}

PoolId pool_in_use(const Device& device) {
  for (auto route = device.routes.rbegin(); route != device.routes.rend(); ++route) {
    if (!route->thread || *route->thread == std::this_thread::get_id()) return route->pool;
  }
  return kDefaultPool;
}

Block take_block(Stream& stream, size_t nbytes) {
  Device& device = machine().devices[stream.device];
  const PoolId pool = pool_in_use(device);
  if (auto block = take_cached(stream, pool, nbytes)) return std::move(*block);
  if (auto block = take_new(stream, pool, nbytes)) return std::move(*block);
  for (auto& [id, other] : device.pools) {
    if (pool != kDefaultPool || !other.use_on_oom || other.holders == 0) continue;
    if (auto block = take_cached(stream, id, nbytes)) return std::move(*block);
  }
  // torch keeps its cache while any allocations are routed to a pool, as cudaFree would break a capture.
  if (device.routes.empty()) {
    ++device.statistics.num_alloc_retries;
    release_cache(device);
    if (auto block = take_new(stream, pool, nbytes)) return std::move(*block);
  }
  using std::to_string;
  ++device.statistics.num_ooms;
  const int64_t allocated = device.statistics.allocated_bytes.all.current;
  throw OutOfMemory("simgpu out of memory. Tried to allocate " + to_string(segment_bytes_for(nbytes)) + " bytes. GPU " +
                    to_string(stream.device) + " has a total capacity of " + to_string(device.capacity_bytes) +
                    " bytes of which " + to_string(device.free_bytes()) + " bytes is free. " + to_string(allocated) +
                    " bytes is allocated by PyTorch, and " + to_string(device.reserved_bytes() - allocated) +
                    " bytes is reserved by PyTorch but unallocated.");
}

template <typename Change>
void change_statistics(Device& device, Change change) {
  Statistics& s = device.statistics;
  std::vector<ByPool*> figures = {&s.allocation,   &s.segment,        &s.allocated_bytes,     &s.reserved_bytes,
                                  &s.active_bytes, &s.inactive_split, &s.inactive_split_bytes, &s.requested_bytes};
  for (auto& [id, pool] : device.pools) figures.push_back(&pool.reserved_bytes);
  for (ByPool* figure : figures) {
    for (Statistic* statistic : {&figure->all, &figure->small_pool, &figure->large_pool}) change(*statistic);
  }
}

}  // namespace

void* allocate(StreamId id, size_t nbytes) {
  const auto entry = enter_for_torch();
  Machine& m = machine();
  spend(m.rates.call_seconds);
  Device& device = m.devices[id.device];
  if (device.routes.empty()) recycle_retired(device, false);
  Stream& stream = stream_of(id);
  Block block = take_block(stream, (nbytes + kGranuleBytes - 1) / kGranuleBytes * kGranuleBytes);
  block.requested_bytes = nbytes;
  block.usable_after = stream.freed;
  const Span span = block.span;
  const bool is_small = block.segment->is_small;
  device.statistics.allocation.add(is_small, 1);
  device.statistics.allocated_bytes.add(is_small, span.size());
  device.statistics.active_bytes.add(is_small, span.size());
  device.statistics.requested_bytes.add(is_small, nbytes);
  ++m.totals.allocations;
  m.blocks.emplace(span.begin, std::move(block));
  return span.begin;
}

void deallocate(void* address) {
  Machine& m = machine();
  if (m.forked || !address) return;
  const Entry entry;
  Block block = std::move(m.blocks.extract(static_cast<char*>(address)).mapped());
  Device& device = device_of(*block.segment);
  const bool is_small = block.segment->is_small;
  device.statistics.allocation.remove(is_small, 1);
  device.statistics.allocated_bytes.remove(is_small, block.span.size());
  device.statistics.requested_bytes.remove(is_small, block.requested_bytes);
  if (block.other_streams.empty()) return recycle(block);
  for (StreamId other : block.other_streams) {
    if (!other.handle || m.streams.contains(other.handle)) block.reusable_after.join(catch_up(stream_of(other)));
  }
  device.retired.push_back(std::move(block));
}

void record_stream(void* address, StreamId id) {
  const auto entry = enter_for_torch();
  const auto found = machine().blocks.find(static_cast<char*>(address));
  if (found == machine().blocks.end()) return;
  Block& block = found->second;
  if (&stream_of(id) != block.segment->owner) block.other_streams.push_back(id);
}

void release_cache(Device& device) {
  recycle_retired(device, true);
  release_segments(device, std::nullopt);
}

void empty_cache() {
  const Entry entry;
  for (Device& device : machine().devices) release_cache(device);
}

Memory memory_of(int device) {
  const std::lock_guard lock(machine().mutex);
  return machine().devices[device];
}

void reset_peaks(int index) {
  const std::lock_guard lock(machine().mutex);
  change_statistics(machine().devices[index], [](Statistic& statistic) { statistic.peak = statistic.current; });
}

void reset_accumulated(int index) {
  const std::lock_guard lock(machine().mutex);
  Device& device = machine().devices[index];
  change_statistics(device, [](Statistic& statistic) { statistic.allocated = statistic.freed = 0; });
  Statistics& s = device.statistics;
  s.num_alloc_retries = s.num_ooms = s.num_device_alloc = s.num_device_free = 0;
}

Block* block_holding(Span span) {
  auto& blocks = machine().blocks;
  auto after = blocks.upper_bound(span.begin);
  if (after == blocks.begin()) return nullptr;
  auto& [begin, block] = *--after;
  return span.end <= begin + block.requested_bytes ? &block : nullptr;
}

}  // namespace simgpu

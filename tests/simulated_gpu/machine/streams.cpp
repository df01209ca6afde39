// The order of work: streams, the host, and the races that their order leaves open.
#include "machine.h"

namespace simgpu {
namespace {

std::string describe(const Use& use) {
  return use.name + (use.access.writes ? " (writing " : " (reading ") + std::to_string(use.access.span.size()) +
         " bytes)";
}

}  // namespace

Handle create_stream(int device, bool syncs_with_default) {
  Machine& m = machine();
  // Reusing the slots of finished streams keeps clocks short.
  size_t slot = 0;
  while (slot < m.slots.size() && (m.slots[slot].in_use || !m.host.covers({slot, m.slots[slot].last_tick}))) ++slot;
  if (slot == m.slots.size()) m.slots.emplace_back();
  m.slots[slot].in_use = true;
  m.streams.emplace(m.next_handle, Stream{device, slot, syncs_with_default});
  return m.next_handle++;
}

Stream& stream_of(StreamId id) {
  return id.handle ? machine().streams.at(id.handle) : *machine().devices[id.device].default_stream;
}

// Adds the orderings that need no event: what the host has seen finish, and CUDA's legacy default stream.
const Clock& catch_up(Stream& stream) {
  Machine& m = machine();
  Stream& default_stream = *m.devices[stream.device].default_stream;
  stream.clock.join(m.host);
  if (stream.syncs_with_default) stream.clock.join(default_stream.clock);
  if (&stream == &default_stream) {
    for (auto& [handle, other] : m.streams) {
      if (other.syncs_with_default && other.device == stream.device) stream.clock.join(other.clock);
    }
  }
  return stream.clock;
}

Stamp advance(Stream& stream) {
  catch_up(stream);
  const Stamp stamp{stream.slot, ++machine().slots[stream.slot].last_tick};
  stream.clock.join(stamp);
  return stamp;
}

Clock all_work_on(int device) {
  Clock everything = machine().devices[device].destroyed_streams;
  for (auto& [handle, stream] : machine().streams) {
    if (stream.device == device) everything.join(stream.clock);
  }
  return everything;
}

void host_waits_for(const Clock& clock, const std::string& reason) {
  wait_until(clock.seconds, reason);
  machine().host.join(clock);
  finish_copies_before(machine().host);
}

void check_and_remember(Block& block, const Clock& clock, Use use) {
  const auto races = [&](const Use& earlier) {
    return !clock.covers(earlier.stamp) && (earlier.access.writes || use.access.writes) &&
           earlier.access.span.overlaps(use.access.span);
  };
  if (auto earlier = std::find_if(block.uses.begin(), block.uses.end(), races); earlier != block.uses.end()) {
    report_violation("race: " + describe(use) + " is not ordered after " + describe(*earlier));
  }
  // Forget a use once nothing can race with it without also racing with this one.
  std::erase_if(block.uses, [&](const Use& earlier) {
    return machine().host.covers(earlier.stamp) ||
           (clock.covers(earlier.stamp) && use.access.span.contains(earlier.access.span) &&
            (use.access.writes || !earlier.access.writes));
  });
  block.uses.push_back(std::move(use));
}

void launch(StreamId id, const std::string& name, const std::vector<Access>& accesses) {
  const auto entry = enter_for_torch();
  Stream& stream = stream_of(id);
  const Stamp stamp = advance(stream);
  land_copies_before(stream.clock);
  for (const Access& access : accesses) {
    Block* block = block_holding(access.span);
    if (!block) {
      const std::string message = "illegal memory access: " + name + " reaches outside every live allocation";
      report_violation(message);
      throw std::runtime_error(message);
    }
    check_and_remember(*block, stream.clock, {access, stamp, false, name});
  }
}

Handle create_torch_stream(int device) {
  const auto entry = enter_for_torch();
  const Handle handle = create_stream(device, false);
  stream_of({device, handle}).belongs_to_torch = true;
  return handle;
}

Clock record(StreamId id) {
  const auto entry = enter_for_torch();
  spend(machine().rates.call_seconds);
  return catch_up(stream_of(id));
}

void wait(StreamId id, const Clock& event) {
  const auto entry = enter_for_torch();
  spend(machine().rates.call_seconds);
  stream_of(id).clock.join(event);
}

void synchronize(const Clock& event, const std::string& reason) {
  const auto entry = enter_for_torch();
  host_waits_for(event, reason);
}

// Without the virtual clock, torch's queries always find the work just finished.
bool query(const Clock& event) {
  const auto entry = enter_for_torch();
  spend(machine().rates.call_seconds);
  if (!has_passed(event)) return false;
  host_waits_for(event, "query");
  return true;
}

void synchronize_device(int device) {
  const auto entry = enter_for_torch();
  ++machine().totals.device_syncs;
  host_waits_for(all_work_on(device), "device");
}

}  // namespace simgpu

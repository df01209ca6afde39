// Drives the native core without Python, from several threads, for the sanitizers to watch.
// Usage: stress FOLDER [SEED]
#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cinttypes>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <list>
#include <random>
#include <string>
#include <thread>
#include <vector>

#include "alignment.h"
#include "disk/engine.h"
#include "kernels/adam.h"
#include "kernels/checked_copy.h"
#include "kernels/checksum.h"
#include "kernels/compute_threads.h"
#include "memory/page_dropper.h"
#include "posix.h"

using namespace offloadctl;

#define CHECK(condition)                                                   \
  do {                                                                     \
    if (!(condition)) {                                                    \
      std::fprintf(stderr, "%s:%d: %s\n", __FILE__, __LINE__, #condition); \
      std::abort();                                                        \
    }                                                                      \
  } while (false)

namespace {

using Random = std::mt19937_64;

constexpr int kThreadCount = 4;
constexpr int kRoundCount = 60;

std::string folder;

Descriptor scratch_file(bool direct) {
  std::string path = folder + "/stress-XXXXXX";
  const int fd = mkstemp(path.data());
  CHECK(fd >= 0 && unlink(path.c_str()) == 0);
  if (direct) CHECK(fcntl(fd, F_SETFL, O_DIRECT) == 0);
  return Descriptor(fd, "mkstemp");
}

template <typename Body>
void in_parallel(uint64_t seed, Body body) {
  std::vector<std::thread> threads;
  for (int index = 0; index < kThreadCount; ++index) {
    threads.emplace_back([=] {
      Random random(seed * kThreadCount + index);
      body(index, random);
    });
  }
  for (std::thread& thread : threads) thread.join();
}

// Heap buffers of the exact size, so that reading one byte too far is caught.
void checksum_kernels_agree(uint64_t seed) {
  Random random(seed);
  for (const ChecksumKernel& kernel : supported_checksum_kernels()) {
    CHECK(kernel.run(reinterpret_cast<const uint8_t*>("123456789"), 9) == 0x995DC9BBDF1939FA);
    for (size_t nbytes = 0; nbytes < 1200; ++nbytes) {
      const size_t skipped_bytes = random() % 32;
      std::vector<uint8_t> buffer(skipped_bytes + nbytes);
      for (uint8_t& byte : buffer) byte = static_cast<uint8_t>(random());
      const uint8_t* data = buffer.data() + skipped_bytes;
      const uint64_t expected = supported_checksum_kernels().back().run(data, nbytes);
      CHECK(kernel.run(data, nbytes) == expected);
      // An aligned target and one that is not, with a guard on both sides.
      for (const size_t start : {size_t{64}, 1 + skipped_bytes}) {
        alignas(64) uint8_t target[1400] = {};
        CHECK(kernel.copy(target + start, data, nbytes) == expected);
        CHECK(std::equal(data, data + nbytes, target + start));
        std::fill_n(target + start, nbytes, 0);
        CHECK(std::count(std::begin(target), std::end(target), 0) == sizeof target);
      }
    }
    std::printf("checksum kernel %s agrees\n", kernel.name);
  }
}

// Any bits at all, so denormals, infinities and NaN too. Of the exact size, as above.
uintptr_t random_array(size_t length, FloatFormat format, Random& random,
                       std::list<std::vector<uint8_t>>& arrays) {
  auto& bytes = arrays.emplace_back(length * (format == FloatFormat::kFloat32 ? 4 : 2));
  for (uint8_t& byte : bytes) byte = static_cast<uint8_t>(random());
  return reinterpret_cast<uintptr_t>(bytes.data());
}

// The checksum of all memory after two updates of a batch that `seed` determines.
uint64_t adam_result(uint64_t seed, const std::string& kernel, size_t thread_count) {
  Random random(seed);
  std::list<std::vector<uint8_t>> arrays;
  std::vector<AdamSlice> slices;
  for (int index = 0; index < 36; ++index) {
    const size_t length = index == 0 ? 70'000 : random() % 600;
    const auto weight = FloatFormat((index + seed) % 3), gradient = FloatFormat(index / 3 % 3);
    const auto state = [&](bool exists) {
      return exists ? random_array(length, FloatFormat::kFloat32, random, arrays) : 0;
    };
    slices.push_back({length, random_array(length, weight, random, arrays), weight,
                      random_array(length, gradient, random, arrays), gradient,
                      state(weight != FloatFormat::kFloat32), state(true), state(true), state(random() % 2),
                      1.0 + index, random() % 2 == 0, random() % 4 == 0});
  }
  const AdamSettings settings{0.01, 0.9, 0.999, 1e-8, 0.1, seed % 2 == 0, seed % 4 == 0, 1.0 + seed % 3};
  // Only the second finds weights that are their rounded masters.
  for (int step = 0; step < 2; ++step) adam_update(settings, slices, thread_count, kernel);
  uint64_t result = 0;
  for (const auto& bytes : arrays) result = 31 * result + checksum(bytes.data(), bytes.size());
  return result;
}

// The printed result is the same on every CPU.
void adam_kernels_agree(uint64_t seed) {
  std::atomic<uint64_t> combined{0};
  in_parallel(seed, [&](int index, Random& random) {
    const uint64_t expected = adam_result(seed + index, "portable", 1);
    combined += expected;
    for (const std::string& kernel : adam_kernel_names()) {
      CHECK(adam_result(seed + index, kernel, 2 + random() % 3) == expected);
      if (random() % 2 == 0) stop_compute_threads();
    }
  });
  for (const std::string& kernel : adam_kernel_names()) {
    std::printf("Adam kernel %s agrees on %016" PRIx64 "\n", kernel.c_str(), combined.load());
  }
}

void compute_threads_run_each_task_once(uint64_t seed) {
  in_parallel(seed, [](int, Random& random) {
    for (int round = 0; round < 10 * kRoundCount; ++round) {
      std::vector<int> runs(random() % 20);
      run_in_parallel(runs.size(), random() % 6, [&](size_t task) {
        ++runs[task];
        if (round % 16 == 0) std::this_thread::yield();
      });
      for (const int count : runs) CHECK(count == 1);
      if (random() % 50 == 0) stop_compute_threads();
    }
  });
  stop_compute_threads();
}

void pages_are_gone_once_finished(uint64_t seed) {
  in_parallel(seed, [](int, Random& random) {
    SlabPool pool;
    PageDropper dropper;
    for (int round = 0; round < kRoundCount; ++round) {
      std::vector<std::shared_ptr<Slab>> slabs(random() % 20);
      for (auto& slab : slabs) {
        slab = pool.take(1 + random() % kMebibyte);
        slab->data()[slab->nbytes() - 1] = 1;
        dropper.drop(reinterpret_cast<uintptr_t>(slab->data()), slab->nbytes());
      }
      dropper.finish();
      for (const auto& slab : slabs) CHECK(slab->data()[slab->nbytes() - 1] == 0);
    }
  });
}

// Up to 150 segments over a new, filled slab: some merge, and the rest can overfill a ring.
std::vector<Segment> random_segments(SlabPool& pool, int fd, Random& random) {
  std::vector<Segment> segments(1 + random() % (random() % 4 == 0 ? 150 : 6));
  int64_t file_offset = 0, slab_offset = 0;
  for (Segment& segment : segments) {
    const int64_t nbytes = 1 + random() % (5 * kAlignmentBytes);
    segment = {fd, file_offset, nullptr, slab_offset, nbytes};
    file_offset += round_up(nbytes, kAlignmentBytes) + random() % 2 * kAlignmentBytes;
    slab_offset += round_up(nbytes, kAlignmentBytes);
  }
  const auto slab = pool.take(slab_offset);
  std::generate_n(reinterpret_cast<uint64_t*>(slab->data()), slab->nbytes() / 8, std::ref(random));
  for (Segment& segment : segments) segment.slab = slab;
  return segments;
}

void round_trip(DiskEngine& engine, SlabPool& pool, int fd, Random& random) {
  std::vector<Segment> segments = random_segments(pool, fd, random);
  const auto source = segments[0].slab, target = pool.take(source->nbytes());
  const auto write = engine.submit(Direction::kWrite, segments);
  std::thread second_waiter([&] { write->wait(); });
  const std::vector<uint64_t> checksums = write->wait();
  second_waiter.join();

  for (Segment& segment : segments) segment.slab = target;
  CHECK(engine.submit(Direction::kRead, segments)->wait() == checksums);
  CHECK(std::equal(source->data(), source->data() + source->nbytes(), target->data()));

  const auto unchecked = pool.take(source->nbytes()), onward = pool.take(source->nbytes());
  std::vector<Copy> copies;
  for (Segment& segment : segments) {
    segment.slab = unchecked;
    copies.push_back({reinterpret_cast<uintptr_t>(onward->data() + segment.slab_offset),
                      reinterpret_cast<uintptr_t>(unchecked->data() + segment.slab_offset),
                      static_cast<size_t>(segment.nbytes)});
  }
  CHECK(engine.submit(Direction::kRead, segments, false)->wait().empty());
  CHECK(copy_with_checksums(copies, 3) == checksums);
}

void fail_and_reuse_the_slab(DiskEngine& engine, SlabPool& pool, int fd, Random& random) {
  std::vector<Segment> segments = random_segments(pool, fd, random);
  segments.front().file_offset = int64_t{1} << 40;
  try {
    engine.submit(Direction::kRead, segments)->wait();
    CHECK(!"a read past the end succeeded");
  } catch (const std::system_error& error) {
    CHECK(error.code().value() == EIO);
  }
  std::memset(segments[0].slab->data(), 0, segments[0].slab->nbytes());
}

void abandon_transfer_slab_and_file(DiskEngine& engine, SlabPool& pool, bool direct, Random& random) {
  const Descriptor file = scratch_file(direct);
  engine.submit(Direction::kWrite, random_segments(pool, file.fd(), random));
}

void mixed_traffic(const char* kind, uint64_t seed) {
  SlabPool pool;
  DiskEngine engine(kind);
  in_parallel(seed, [&](int index, Random& random) {
    const bool direct = index != 0;
    const Descriptor file = scratch_file(direct);
    for (int round = 0; round < (direct ? kRoundCount : kRoundCount / 6); ++round) {
      round_trip(engine, pool, file.fd(), random);
      fail_and_reuse_the_slab(engine, pool, file.fd(), random);
      abandon_transfer_slab_and_file(engine, pool, direct, random);
    }
  });
  engine.close();
  CHECK(pool.mapped_bytes() == 0);
}

void close_while_others_submit(const char* kind, uint64_t seed) {
  SlabPool pool;
  DiskEngine engine(kind);
  in_parallel(seed, [&](int index, Random& random) {
    const Descriptor file = scratch_file(true);
    std::vector<std::unique_ptr<Transfer>> transfers;
    try {
      for (int count = 0; index > 0 || count < 3; ++count) {
        transfers.push_back(engine.submit(Direction::kWrite, random_segments(pool, file.fd(), random)));
      }
    } catch (const std::runtime_error& error) {
      CHECK(std::strstr(error.what(), "closed"));
    }
    engine.close();
    for (const auto& transfer : transfers) CHECK(transfer->done() && !transfer->wait().empty());
  });
  CHECK(pool.mapped_bytes() == 0);
}

void transfer_outlives_its_engine(const char* kind, uint64_t seed) {
  Random random(seed);
  SlabPool pool;
  const Descriptor file = scratch_file(true);
  const auto transfer = DiskEngine(kind).submit(Direction::kWrite, random_segments(pool, file.fd(), random));
  CHECK(transfer->done() && !transfer->wait().empty());
}

bool kernel_blocks_io_uring() {
  try {
    DiskEngine("io_uring");
    return false;
  } catch (const std::system_error& error) {
    CHECK(error.code().value() == EPERM || error.code().value() == ENOSYS);
    return true;
  }
}

}  // namespace

int main(int argc, char** argv) {
  CHECK(argc >= 2);
  folder = argv[1];
  const uint64_t seed = argc > 2 ? std::stoull(argv[2]) : 0;
  checksum_kernels_agree(seed);
  adam_kernels_agree(seed);
  compute_threads_run_each_task_once(seed);
  pages_are_gone_once_finished(seed);
  for (const char* kind : {"threads", "io_uring"}) {
    if (std::strcmp(kind, "io_uring") == 0 && kernel_blocks_io_uring()) {
      std::puts("engine io_uring SKIPPED: the kernel blocks it");
      continue;
    }
    mixed_traffic(kind, seed);
    for (uint64_t round = 0; round < 10; ++round) {
      close_while_others_submit(kind, seed + round);
      transfer_outlives_its_engine(kind, seed + round);
    }
    std::printf("engine %s passed\n", kind);
  }
}

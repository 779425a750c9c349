#include "pages.h"

#include <algorithm>
#include <array>
#include <cstdint>

#ifdef __linux__
#include <fcntl.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <unistd.h>
#endif

namespace fusedops {

#ifdef MADV_HUGEPAGE
namespace {

constexpr std::uint64_t kHugePage = std::uint64_t{1} << 21;

// glibc gives an allocation of this size a mapping of its own.
constexpr std::uint64_t kOwnMapping = std::uint64_t{32} << 20;

// Linux's `procmap_query`, which headers before version 6.11 lack.
struct MappingQuery {
  std::uint64_t size = sizeof(MappingQuery);
  std::uint64_t flags = 0;
  std::uint64_t address = 0;
  std::uint64_t start = 0;
  std::uint64_t end = 0;
  std::array<std::uint64_t, 3> unread{};
  std::uint64_t inode = 0;
  std::array<std::uint64_t, 4> rest{};
};

// The mapping that holds the address. It is empty if the system cannot tell.
MappingQuery mapping_at(std::uint64_t address) {
  MappingQuery query;
  query.address = address;
  const int maps = open("/proc/self/maps", O_RDONLY | O_CLOEXEC);
  if (maps < 0) return {};
  const bool is_found = ioctl(maps, _IOWR('f', 17, MappingQuery), &query) == 0;
  close(maps);
  return is_found ? query : MappingQuery{};
}

}  // namespace

void advise_huge_pages(void* data, std::size_t bytes) {
  if (bytes < kHugePage / 2) return;
  const auto address = reinterpret_cast<std::uintptr_t>(data);
  std::uint64_t start = address / kHugePage * kHugePage;
  std::uint64_t end = (address + bytes + kHugePage - 1) / kHugePage * kHugePage;

  // An array is usually a slice of the one buffer that holds all of a program's temporaries. The advice then covers
  // the whole buffer, so that the results of XLA's own operations get huge pages too.
  const MappingQuery mapping = mapping_at(address);
  const bool is_heap = address < reinterpret_cast<std::uintptr_t>(sbrk(0));
  if (mapping.end - mapping.start >= kOwnMapping && mapping.inode == 0 && !is_heap) {
    start = mapping.start;
    end = std::max(mapping.end, address + bytes);
  }
  madvise(static_cast<char*>(data) - (address - start), end - start, MADV_HUGEPAGE);
}
#else
void advise_huge_pages(void* /*data*/, std::size_t /*bytes*/) {}
#endif

}  // namespace fusedops

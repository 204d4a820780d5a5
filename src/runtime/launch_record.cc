#include "runtime/launch_record.h"

// zlib's library is on every Linux system, but its header often is not.
extern "C" {
unsigned long crc32(unsigned long crc, const void* data, unsigned size);
int uncompress(void* target, unsigned long* target_size, const void* source, unsigned long size);
}

namespace jc::runtime {
namespace {

constexpr std::string_view kMagic = "JCLR";
constexpr std::uint32_t kFormatVersion = 2;
constexpr std::size_t kDigestBytes = 32;

[[noreturn]] void damaged(const std::string& how) {
  throw Error("the launch record is damaged (" + how +
              "); trace or export the program again, and clear JAX's compilation cache if it "
              "came from there");
}

class Reader {
 public:
  explicit Reader(std::string_view bytes) : rest_(bytes) {}

  std::string_view take(std::size_t size) {
    if (size > rest_.size()) damaged("it ends early");
    const std::string_view taken = rest_.substr(0, size);
    rest_.remove_prefix(size);
    return taken;
  }

  template <class T = std::uint32_t>
  T number() {
    T value;
    take(sizeof(T)).copy(reinterpret_cast<char*>(&value), sizeof(T));
    return value;
  }

  std::string_view blob() { return take(number()); }

  [[nodiscard]] std::string_view rest() const { return rest_; }

 private:
  std::string_view rest_;
};

struct Header {
  std::uint32_t version;
  std::uint32_t checksum;  // Of what follows.
};

Header read_header(Reader& reader) {
  if (reader.take(kMagic.size()) != kMagic) damaged("it does not start with JCLR");
  const std::uint32_t version = reader.number();
  if (version < 1 || version > kFormatVersion) {
    throw Error("the launch record has format version " + std::to_string(version) +
                ", and this release reads up to version " + std::to_string(kFormatVersion) +
                "; upgrade jax_cutlass, or export the program again");
  }
  return {version, reader.number()};
}

Slot read_slot(Reader& reader, std::size_t bytes, const Launch& launch, std::size_t buffers) {
  const Slot slot{reader.number(), reader.number()};
  if (slot.offset + bytes > launch.params.size() || slot.buffer >= buffers)
    damaged("a slot is out of range");
  return slot;
}

TensorMapRecipe read_tensor_map(Reader& reader, const Launch& launch, std::size_t buffers) {
  TensorMapRecipe recipe{};
  recipe.slot = read_slot(reader, TensorMapRecipe::kBytes, launch, buffers);
  recipe.element_type = reader.number<std::int32_t>();
  recipe.swizzle = reader.number<std::int32_t>();
  for (std::uint32_t& extent : recipe.box) extent = reader.number();
  for (std::uint64_t& extent : recipe.extents) extent = reader.number<std::uint64_t>();
  for (std::uint64_t& stride : recipe.strides) stride = reader.number<std::uint64_t>();
  return recipe;
}

Launch read_launch(Reader& reader, std::uint32_t version, std::size_t buffers) {
  Launch launch{};
  launch.digest = reader.take(kDigestBytes);
  launch.name = reader.blob();
  launch.arch = reader.blob();
  for (std::uint32_t& extent : launch.grid) extent = reader.number();
  launch.threads = reader.number();
  launch.shared_bytes = reader.number();
  launch.params = reader.blob();
  if (launch.params.size() > kMaxParamBytes) damaged("the parameters are too long");
  for (std::uint32_t left = reader.number(); left > 0; --left) {
    launch.slots.push_back(read_slot(reader, sizeof(void*), launch, buffers));
  }
  for (std::uint32_t left = version >= 2 ? reader.number() : 0; left > 0; --left) {
    launch.tensor_maps.push_back(read_tensor_map(reader, launch, buffers));
  }
  launch.cubin_bytes = reader.number();
  launch.compressed_cubin = reader.blob();
  return launch;
}

}  // namespace

LaunchRecord parse_record(std::string_view bytes) {
  Reader reader(bytes);
  const std::uint32_t version = read_header(reader).version;
  LaunchRecord record;
  for (std::uint32_t left = reader.number(); left > 0; --left) {
    record.buffer_bytes.push_back(reader.number<std::uint64_t>());
  }
  for (std::uint32_t left = reader.number(); left > 0; --left) {
    record.launches.push_back(read_launch(reader, version, record.buffer_bytes.size()));
  }
  if (!reader.rest().empty()) damaged("it runs on past its end");
  return record;
}

void verify_record(std::string_view bytes) {
  Reader reader(bytes);
  const std::uint32_t checksum = read_header(reader).checksum;
  if (crc32(0, reader.rest().data(), static_cast<unsigned>(reader.rest().size())) != checksum) {
    damaged("its checksum is wrong");
  }
  parse_record(bytes);
}

std::string decompress_cubin(const Launch& launch) {
  std::string cubin(launch.cubin_bytes, '\0');
  unsigned long size = cubin.size();
  const std::string_view source = launch.compressed_cubin;
  if (uncompress(cubin.data(), &size, source.data(), source.size()) != 0 || size != cubin.size()) {
    damaged("its kernel does not decompress");
  }
  return cubin;
}

}  // namespace jc::runtime

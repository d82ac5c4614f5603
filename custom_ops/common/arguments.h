// Reads an op's untyped arguments into typed, shape-checked views.
#pragma once

#include <stdexcept>
#include <string>
#include <type_traits>
#include <vector>

#include "base.h"
#include "c_api.h"

namespace fd {

inline void require(bool holds, const char* subject, const char* complaint) {
  if (!holds) throw std::invalid_argument(std::string(subject) + " " + complaint);
}

inline void require_index(int64_t index, int64_t count, const char* name) {
  require(index >= 0 && index < count, name, "is out of range");
}

inline void require_aligned(const void* data, size_t bytes, const char* name) {
  require(reinterpret_cast<uintptr_t>(data) % bytes == 0, name, "is misaligned");
}

template <class T>
struct Table {
  T* data;
  int count;
  int64_t width;

  FD_INLINE T* row(int64_t index) const { return data + index * width; }
  FD_INLINE T& operator[](int64_t index) const { return *row(index); }
};

// A matrix of `outputs` by `inputs`, in the layout that this target's `pack` op gave it.
struct Weight {
  Table<const uint8_t> bytes;
  int outputs;
  int inputs;
  int bits;  // 16, or 8 or 4 if it is quantized
};

// No count or size is larger, so that sums and small multiples of them fit an int.
constexpr int kLargestSize = 1 << 24;

// An op derives from this and initializes each member from the next argument, so its declaration is at
// once its signature and its shape check.
class Arguments {
 public:
  Arguments(const FdArgument* first, int count, bool on_gpu)
      : next_(first), end_(first + count), on_gpu_(on_gpu) {}
  bool exhausted() const { return next_ >= end_; }

 protected:
  static constexpr int kAny = -1;
  enum Memory { kDevice, kHost };

  double real(const char* name) {
    const FdArgument& argument = take(name);
    require(argument.rows < 0, name, "must be a number");
    return argument.value;
  }

  int integer(const char* name, int least = 0, int multiple = 1, int most = kLargestSize) {
    const double value = real(name);
    require(value >= least && value <= most && value == int(value) && int(value) % multiple == 0, name,
            "is out of range");
    return int(value);
  }

  // The first `count` rows of an array; buffers are allocated once, for the largest step.
  template <class T>
  Table<T> table(const char* name, int count = kAny, int64_t width = kAny, Memory memory = kDevice) {
    const FdArgument& argument = take(name);
    const int64_t given_width = argument.row_bytes / int64_t(sizeof(T));
    require(argument.rows >= 0, name, "must be an array");
    require(argument.data && argument.rows > 0 && argument.row_bytes > 0, name, "is empty");
    require(argument.on_gpu == (on_gpu_ && memory == kDevice), name, "is on the wrong device");
    require(holds<T>(argument), name, "has the wrong type");
    require(std::is_const_v<T> || !argument.read_only, name, "is read-only");
    require(argument.rows >= count && argument.rows <= INT32_MAX, name, "has the wrong number of rows");
    require(argument.row_bytes % sizeof(T) == 0 && (width == kAny || width == given_width), name,
            "has the wrong width");
    // A GPU reads fp32 and bf16 16 bytes at a time.
    constexpr bool kVectors = std::is_same_v<const T, const float> || std::is_same_v<const T, const Bf16>;
    require_aligned(argument.data, kVectors && argument.on_gpu ? 16 : alignof(T), name);
    return {static_cast<T*>(argument.data), count == kAny ? int(argument.rows) : count, given_width};
  }

  bool last_was_read_only() const { return next_[-1].read_only; }

  // One row, or null if the number 0 stands in its place.
  const float* optional_row(const char* name, int64_t width) {
    if (!exhausted() && next_->rows < 0) return integer(name, 0, 1, 0), nullptr;
    return table<const float>(name, 1, width).data;
  }

  // Two arguments: how many records are in use, and their array.
  template <class T>
  Table<T> records(const char* name, Memory memory = kDevice, int least = 1) {
    const int count = integer(name, least, 1, INT32_MAX);
    return table<T>(name, count, 1, memory);
  }

  // All the arguments that are left: at least one array, and all of one width.
  template <class T>
  std::vector<Table<T>> remaining_tables(const char* name, Memory memory) {
    std::vector<Table<T>> tables{table<T>(name, kAny, kAny, memory)};
    while (!exhausted()) tables.push_back(table<T>(name, kAny, tables[0].width, memory));
    return tables;
  }

  int weight_bits(const char* name) {
    const int bits = integer(name, 4, 4, 16);
    require(bits != 12, name, "is out of range");
    return bits;
  }

  Weight weight(const char* name, int64_t outputs = kAny, int inputs = kAny) {
    const Weight given{table<const uint8_t>(name, 1), integer(name, 1), integer(name, 1), weight_bits(name)};
    require((outputs == kAny || outputs == given.outputs) && (inputs == kAny || inputs == given.inputs), name,
            "has the wrong shape");
    require_aligned(given.bytes.data, on_gpu_ ? 16 : 1, name);
    return given;
  }

 private:
  // A table of bytes takes an array of any type, and raw memory serves for any table.
  template <class T>
  static bool holds(const FdArgument& array) {
    constexpr char kKind = std::is_class_v<T>            ? 'V'
                           : std::is_floating_point_v<T> ? 'f'
                           : std::is_signed_v<T>         ? 'i'
                                                         : 'u';
    return sizeof(T) == 1 || (array.kind == 'u' && array.item_bytes == 1) ||
           (array.kind == kKind && array.item_bytes == sizeof(T));
  }

  const FdArgument& take(const char* name) {
    require(!exhausted(), name, "is missing");
    return *next_++;
  }

  const FdArgument* next_;
  const FdArgument* end_;
  bool on_gpu_;
};

}  // namespace fd

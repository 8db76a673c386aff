#pragma once

#include <cstdint>
#include <initializer_list>

#include "cc/base/dtype.h"
#include "cc/base/status.h"
#include "xla/ffi/api/ffi.h"

// Checks on XLA's buffers. Python has checked them already, but an exported program can name an
// FFI target with any operands. `name` is the buffer's name in error messages.
namespace te_jax {

namespace ffi = xla::ffi;

using Buffer = ffi::AnyBuffer;
using Result = ffi::Result<Buffer>;

// An absent operand or result has no elements.
inline bool IsPresent(const Buffer& buffer) { return buffer.element_count() > 0; }

// Null for a buffer with no elements.
template <typename T = void>
T* Data(const Buffer& buffer) {
  return IsPresent(buffer) ? static_cast<T*>(buffer.untyped_data()) : nullptr;
}

// Of a buffer whose rank has been checked.
inline int64_t Dim(const Buffer& buffer, int axis) { return buffer.dimensions()[axis]; }

// In an expected shape, a dimension of any size.
inline constexpr int64_t kAnySize = -1;

ffi::Error ToError(const Status& status);

// Reads the buffer's floating-point type.
Status DecodeDType(const Buffer& buffer, const char* name, DType* dtype);

Status CheckType(const Buffer& buffer, const char* name, ffi::DataType expected);

Status CheckShape(const Buffer& buffer, const char* name, std::initializer_list<int64_t> expected);

// Checks both the type and the shape.
Status CheckBuffer(const Buffer& buffer, const char* name, ffi::DataType type,
                   std::initializer_list<int64_t> shape);

// The same for a buffer that may be absent.
Status CheckOptional(const Buffer& buffer, const char* name, ffi::DataType type,
                     std::initializer_list<int64_t> shape);

// Checks that `operand`, if it is present, is aliased to `result`.
Status CheckAliased(const Buffer& operand, const char* name, const Buffer& result);

Status CheckAtMost(int64_t value, const char* name, int64_t limit);

// Checks that `value` is in [1, most].
Status CheckCount(int64_t value, const char* name, int64_t most);

}  // namespace te_jax

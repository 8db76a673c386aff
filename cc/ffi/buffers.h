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

// In an expected shape, a dimension of any size.
inline constexpr int64_t kAnySize = -1;

ffi::Error ToError(const Status& status);

// Reads the buffer's floating-point type.
Status DecodeDType(const ffi::AnyBuffer& buffer, const char* name, DType* dtype);

Status CheckType(const ffi::AnyBuffer& buffer, const char* name, ffi::DataType expected);

Status CheckShape(const ffi::AnyBuffer& buffer, const char* name,
                  std::initializer_list<int64_t> expected);

// Checks both the type and the shape.
Status CheckBuffer(const ffi::AnyBuffer& buffer, const char* name, ffi::DataType type,
                   std::initializer_list<int64_t> shape);

Status CheckAtMost(int64_t value, const char* name, int64_t limit);

// The data of an operand that is empty when it is absent, or null.
inline const void* OptionalData(const ffi::AnyBuffer& buffer) {
  return buffer.element_count() ? buffer.untyped_data() : nullptr;
}

}  // namespace te_jax

#include "cc/ffi/buffers.h"

#include <algorithm>
#include <sstream>
#include <string>

namespace te_jax {
namespace {

template <typename... Parts>
Status Invalid(const Parts&... parts) {
  std::ostringstream message;
  (message << ... << parts);
  return Status::InvalidArgument(message.str());
}

template <typename Shape>
std::string Format(const Shape& shape) {
  std::string text;
  for (int64_t size : shape) {
    if (!text.empty()) text += ", ";
    text += size == kAnySize ? "any" : std::to_string(size);
  }
  return "[" + text + "]";
}

}  // namespace

ffi::Error ToError(const Status& status) {
  if (status.ok()) return ffi::Error::Success();
  const bool invalid = status.code() == Status::Code::kInvalidArgument;
  return ffi::Error(invalid ? ffi::ErrorCode::kInvalidArgument : ffi::ErrorCode::kInternal,
                    "te_jax: " + status.message());
}

Status DecodeDType(const Buffer& buffer, const char* name, DType* dtype) {
  switch (buffer.element_type()) {
    case ffi::F16:
      *dtype = DType::kF16;
      break;
    case ffi::BF16:
      *dtype = DType::kBF16;
      break;
    case ffi::F32:
      *dtype = DType::kF32;
      break;
    case ffi::F64:
      *dtype = DType::kF64;
      break;
    default:
      return Invalid(name, " must be F16, BF16, F32 or F64, got ", buffer.element_type());
  }
  return Status::Ok();
}

Status CheckType(const Buffer& buffer, const char* name, ffi::DataType expected) {
  if (buffer.element_type() == expected) return Status::Ok();
  return Invalid(name, " must be ", expected, ", got ", buffer.element_type());
}

Status CheckShape(const Buffer& buffer, const char* name, std::initializer_list<int64_t> expected) {
  const auto shape = buffer.dimensions();
  const auto fits = [](int64_t size, int64_t wanted) {
    return wanted == kAnySize || size == wanted;
  };
  if (std::equal(shape.begin(), shape.end(), expected.begin(), expected.end(), fits)) {
    return Status::Ok();
  }
  return Invalid(name, " must have shape ", Format(expected), ", got ", Format(shape));
}

Status CheckBuffer(const Buffer& buffer, const char* name, ffi::DataType type,
                   std::initializer_list<int64_t> shape) {
  TE_RETURN_IF_ERROR(CheckType(buffer, name, type));
  return CheckShape(buffer, name, shape);
}

Status CheckOptional(const Buffer& buffer, const char* name, ffi::DataType type,
                     std::initializer_list<int64_t> shape) {
  return IsPresent(buffer) ? CheckBuffer(buffer, name, type, shape) : Status::Ok();
}

Status CheckAliased(const Buffer& operand, const char* name, const Buffer& result) {
  if (!IsPresent(operand) || Data(operand) == Data(result)) return Status::Ok();
  return Invalid(name, " must be aliased to the result");
}

Status CheckAtMost(int64_t value, const char* name, int64_t limit) {
  if (value <= limit) return Status::Ok();
  return Invalid(name, " must be at most ", limit, ", got ", value);
}

Status CheckCount(int64_t value, const char* name, int64_t most) {
  if (value < 1) return Invalid(name, " must be at least 1, got ", value);
  return CheckAtMost(value, name, most);
}

}  // namespace te_jax

#pragma once

#include <string>
#include <utility>

namespace te_jax {

// Errors are values: an exception must not cross the FFI boundary.
class [[nodiscard]] Status {
 public:
  enum class Code { kOk, kInvalidArgument, kInternal };

  static Status Ok() { return {Code::kOk, {}}; }
  static Status InvalidArgument(std::string why) {
    return {Code::kInvalidArgument, std::move(why)};
  }
  static Status Internal(std::string why) { return {Code::kInternal, std::move(why)}; }

  bool ok() const { return code_ == Code::kOk; }
  Code code() const { return code_; }
  const std::string& message() const { return message_; }

 private:
  Status(Code code, std::string message) : code_(code), message_(std::move(message)) {}

  Code code_;
  std::string message_;
};

}  // namespace te_jax

#define TE_RETURN_IF_ERROR(expression)                                          \
  do {                                                                          \
    if (::te_jax::Status status_ = (expression); !status_.ok()) return status_; \
  } while (false)

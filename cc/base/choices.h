#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <tuple>

#include "cc/base/constant.h"
#include "cc/base/host_device.h"
#include "cc/base/status.h"

namespace te_jax {

// A table whose rows are types, each with a `kName`. Programs name a row, and only this build's
// kernels ever see its index, so rows may be added anywhere.
template <typename... Rows>
struct Choices {
  // Finds the row called `name`. `what` says in an error what kind of thing that is.
  static Status Find(std::string_view name, const char* what, int32_t* index) {
    constexpr std::string_view kNames[] = {Rows::kName...};
    for (*index = 0; *index < kCount; ++*index) {
      if (kNames[*index] == name) return Status::Ok();
    }
    const std::string names = ((" " + std::string(Rows::kName)) + ...);
    return Status::InvalidArgument("there is no " + std::string(what) + " called '" +
                                   std::string(name) + "', only:" + names);
  }

  // Calls `function` with a value of the row's type.
  template <typename Function>
  TE_HOST_DEVICE static void With(int32_t index, Function function) {
    WithConstant<0, kCount - 1>(index, [&](auto row) TE_INLINE {
      function(std::tuple_element_t<row.value, std::tuple<Rows...>>());
    });
  }

 private:
  static constexpr int32_t kCount = sizeof...(Rows);
};

}  // namespace te_jax

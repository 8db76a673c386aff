#pragma once

#include <array>
#include <initializer_list>
#include <type_traits>
#include <utility>

#include "cc/base/status.h"
#include "cc/base/tasks.h"
#include "cc/ffi/buffers.h"
#include "cc/ffi/parallel_for.h"
#include "cc/ffi/registry.h"

struct CUstream_st;  // A cudaStream_t points to one.

// The one way to write a handler: a function decodes XLA's buffers into a problem of cc/base/, a
// second launches that problem, and the first bad status of the two is the call's.
//
//   Status DecodeScale(Scale* problem, Buffer x, Result out, float factor);
//   inline constexpr Decoder kScale(DecodeScale, "factor");
//
//   TE_CPU_HANDLER(te_scale_cpu, kScale.Then(TasksFor));
//   TE_CUDA_HANDLER(te_scale_v2, kScale.Then(Launch));
//
// The two functions' parameters are the target's signature, in order. A Buffer is an operand and a
// Result a result; XLA supplies a stream or an allocator; anything else is an attribute, and its
// name follows the function. Python adds the revision to the target's name.
namespace te_jax {
namespace binding {

// What XLA's binding calls a parameter that it supplies itself, or else void.
template <typename T>
using Context = std::conditional_t<
    std::is_same_v<T, CUstream_st*>, ffi::PlatformStream<CUstream_st*>,
    std::conditional_t<
        std::is_same_v<T, ffi::ThreadPool> || std::is_same_v<T, ffi::ScratchAllocator>, T, void>>;

template <typename T>
inline constexpr bool kIsAttribute =
    !std::is_same_v<T, Buffer> && !std::is_same_v<T, Result> && std::is_void_v<Context<T>>;

template <typename... Parameters>
inline constexpr int kAttributes = (0 + ... + kIsAttribute<Parameters>);

template <typename T, typename Binding>
auto AddOne(Binding&& binding, const char* const* name) {
  if constexpr (kIsAttribute<T>) {
    return std::move(binding).template Attr<T>(*name);
  } else if constexpr (std::is_same_v<T, Buffer>) {
    return std::move(binding).template Arg<Buffer>();
  } else if constexpr (std::is_same_v<T, Result>) {
    return std::move(binding).template Ret<Buffer>();
  } else {
    return std::move(binding).template Ctx<Context<T>>();
  }
}

// Appends parameters to a binding. The attributes among them take `names` in turn.
template <typename First, typename... Rest, typename Binding>
auto Add(Binding&& binding, const char* const* names) {
  if constexpr (sizeof...(Rest) == 0) {
    return AddOne<First>(std::move(binding), names);
  } else {
    return Add<Rest...>(AddOne<First>(std::move(binding), names), names + kIsAttribute<First>);
  }
}

}  // namespace binding

// A decoding function and the names of its attributes. It serves every platform.
template <typename Problem, typename... Parameters>
class Decoder {
 public:
  template <typename... Names>
  constexpr explicit Decoder(Status (*decode)(Problem*, Parameters...), Names... names)
      : decode_(decode), names_{names...} {
    static_assert(sizeof...(Names) == binding::kAttributes<Parameters...>, "name each attribute");
  }

  // On the CPU, a problem is launched by running its tasks on XLA's threads.
  auto Then(cpu::Tasks (*tasks_for)(const Problem&)) const {
    const auto run = [decode = decode_, tasks_for](Parameters... parameters, ffi::ThreadPool pool) {
      Problem problem{};
      const Status status = decode(&problem, parameters...);
      if (!status.ok()) return ReadyFuture(status);
      cpu::Tasks tasks = tasks_for(problem);
      return ParallelFor(pool, tasks.count, std::move(tasks.run));
    };
    return Maker<ffi::ThreadPool>(run);
  }

  // A GPU's launcher takes the stream, and may have results and attributes of its own.
  template <typename... More, typename... Names>
  auto Then(Status (*launch)(const Problem&, More...), Names... names) const {
    const auto run = [decode = decode_, launch](Parameters... parameters, More... more) {
      Problem problem{};
      const Status status = decode(&problem, parameters...);
      return ToError(status.ok() ? launch(problem, std::move(more)...) : status);
    };
    return Maker<More...>(run, names...);
  }

 private:
  // Returns a function from a target's traits to XLA's handler for it.
  template <typename... More, typename Run, typename... Names>
  auto Maker(Run run, Names... names) const {
    static_assert(sizeof...(Names) == binding::kAttributes<More...>, "name each attribute");
    const std::array<const char*, sizeof...(Names)> more_names{names...};
    return [run, own_names = names_, more_names](std::initializer_list<ffi::Traits> traits) {
      auto decoded = binding::Add<Parameters...>(ffi::Ffi::Bind(), own_names.data());
      return binding::Add<More...>(std::move(decoded), more_names.data()).To(run, traits);
    };
  }

  Status (*decode_)(Problem*, Parameters...);
  std::array<const char*, binding::kAttributes<Parameters...>> names_;
};

}  // namespace te_jax

// Each defines the target `name`, at namespace scope in an `alwayslink` library.
#define TE_CPU_HANDLER(name, ...) TE_HANDLER(name, "cpu", nullptr, {}, __VA_ARGS__)

// CUDA graphs capture it, so it must never allocate, synchronise or read device memory on the host.
#define TE_CUDA_HANDLER(name, ...) \
  TE_HANDLER(name, "CUDA", nullptr, {::xla::ffi::Traits::kCmdBufferCompatible}, __VA_ARGS__)

// One that may do those things, and whose initialize stage has more to do than load the kernels.
#define TE_UNCAPTURED_CUDA_HANDLER(name, initialize, ...) \
  TE_HANDLER(name, "CUDA", initialize, {}, __VA_ARGS__)

#define TE_HANDLER(name, platform, initialize, traits, ...)       \
  static XLA_FFI_Error* name(XLA_FFI_CallFrame* frame) {          \
    static const auto* handler = (__VA_ARGS__)(traits).release(); \
    return handler->Call(frame);                                  \
  }                                                               \
  [[maybe_unused]] static const bool name##_registered =          \
      (::te_jax::Handlers().push_back({#name, platform, name, initialize}), true)

// Registers each kernel as `torch.ops.kerasops.<name>`, through the stable ABI.
// The overload `overwrite` also takes the inputs whose memory an output may reuse.
#include <dlfcn.h>
#include <torch/csrc/stable/accelerator.h>
#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/ops.h>
#include <torch/csrc/stable/tensor.h>

#include <optional>
#include <utility>

#include "bindings/binding.h"

namespace kerasops {

struct PlannedCall {
  const Kernel* kernel;
  int32_t device_type, device;
  Call call;
};

namespace {

namespace stable = torch::stable;
using stable::Tensor;
using stable::detail::StableLibrary;
using Type = torch::headeronly::ScalarType;

constexpr TypeCodes<Type> kTypes = {
    Type::Float, Type::BFloat16, Type::Half,   Type::Double, Type::Char,   Type::Short, Type::Int,
    Type::Long,  Type::Byte,     Type::UInt16, Type::UInt32, Type::UInt64, Type::Bool};

// Looked up by name, so that one binary serves builds of torch with and without CUDA.
AOTITorchError (*current_cuda_stream)(int32_t device, void** stream);

void find_cuda_stream_getter() {
  void* library = dlopen("libtorch_cuda.so", RTLD_LAZY);
  void* getter = library ? dlsym(library, "aoti_torch_get_current_cuda_stream") : nullptr;
  if (!getter) throw std::runtime_error(dlerror());
  current_cuda_stream = reinterpret_cast<decltype(current_cuda_stream)>(getter);
}

bool is_overwritten(const Signature& signature, int input) {
  return std::any_of(signature.outputs.begin(), signature.outputs.end(),
                     [&](const TensorSpec& output) { return output.overwrites == input; });
}

std::string schema(const Signature& signature, bool overwrite) {
  std::string text = "(";
  for (size_t i = 0; i < signature.inputs.size(); ++i) {
    bool written = overwrite && is_overwritten(signature, i);
    text += written ? "Tensor(a" + std::to_string(i) + "!)? " : "Tensor? ";
    text += signature.inputs[i].name + ", ";
  }
  for (const OptionSpec& option : signature.options) {
    text += (option.integer ? "SymInt " : "float ") + option.name + ", ";
  }
  return text + "int wanted) -> Tensor[]";
}

// Half the cost of `stable::new_empty`, which looks its op up by name.
Tensor allocate(const PlannedCall& planned, const std::vector<int64_t>& shape, DType dtype) {
  std::vector<int64_t> strides(shape.size(), 1);
  for (int axis = int(shape.size()) - 1; axis > 0; --axis) {
    strides[axis - 1] = strides[axis] * std::max<int64_t>(shape[axis], 1);
  }
  AtenTensorHandle handle;
  TORCH_ERROR_CODE_CHECK(aoti_torch_empty_strided(
      shape.size(), shape.data(), strides.data(),
      stable::detail::to<int32_t>(stable::detail::from(kTypes[int(dtype)])), planned.device_type,
      planned.device, &handle));
  return Tensor(handle);
}

thread_local std::optional<PlannedCall> last_call;

void launch(PlannedCall& planned) {
  std::optional<stable::accelerator::DeviceGuard> guard;
  if (!planned.kernel->traits.on_host) {
    guard.emplace(planned.device);
    TORCH_ERROR_CODE_CHECK(current_cuda_stream(planned.device, &planned.call.stream));
  }
  std::optional<Tensor> workspace;
  if (int64_t bytes = planned.kernel->traits.workspace_bytes) {
    workspace = allocate(planned, {bytes}, DType::kUInt8);
    planned.call.workspace = workspace->mutable_data_ptr();
  }
  planned.kernel->launch(planned.call);
}

// Returns the wanted outputs, but for those that were written into an input.
void run(const Kernel& kernel, bool overwrite, StableIValue* stack) {
  const Signature& signature = kernel.signature;
  PlannedCall planned{.kernel = &kernel, .call = Call(signature)};
  Call& call = planned.call;
  std::vector<std::optional<Tensor>> inputs(call.inputs.size());
  StableIValue* next = stack;
  for (auto& input : inputs) input = stable::detail::to<std::optional<Tensor>>(*next++);
  for (size_t i = 0; i < call.options.size(); ++i, ++next) {
    call.options[i] = signature.options[i].integer ? stable::detail::to<int64_t>(*next)
                                                   : stable::detail::to<double>(*next);
  }
  int64_t wanted = stable::detail::to<int64_t>(*next);

  for (size_t i = 0; i < inputs.size(); ++i) {
    if (!inputs[i]) continue;
    Tensor& input = *inputs[i];
    const TensorSpec& spec = signature.inputs[i];
    if (!inputs[0] || input.get_device_index() != inputs[0]->get_device_index()) {
      throw std::invalid_argument("`" + spec.name + "` must be on the device of `" +
                                  signature.inputs[0].name + "`.");
    }
    if (is_overwritten(signature, i) && !(overwrite && input.is_contiguous())) {
      throw std::invalid_argument("`" + spec.name + "` must be contiguous, and is only for the " +
                                  "`overwrite` overload.");
    }
    if (!input.is_contiguous()) input = stable::contiguous(input);
    auto shape = input.sizes();
    call.inputs[i] = {true,
                      find_dtype(kTypes, input.scalar_type(), spec),
                      {shape.begin(), shape.end()},
                      const_cast<void*>(input.const_data_ptr())};
  }
  kernel.plan(call, wanted);

  planned.device = inputs[0]->get_device_index();
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_device_type(inputs[0]->get(), &planned.device_type));
  std::vector<Tensor> outputs;
  for (size_t i = 0; i < call.outputs.size(); ++i) {
    Array& output = call.outputs[i];
    int reused = signature.outputs[i].overwrites;
    if (!output.present) continue;
    if (reused >= 0 && inputs[reused]) {
      output.data = inputs[reused]->mutable_data_ptr();
    } else {
      outputs.push_back(allocate(planned, output.shape, output.dtype));
      output.data = outputs.back().mutable_data_ptr();
    }
  }
  launch(last_call.emplace(std::move(planned)));
  stack[0] = stable::detail::from(outputs);
}

// The stable ABI takes a bare function pointer, so each overload needs a function of its own.
constexpr size_t kMaxOverloads = 128;
std::array<std::pair<const Kernel*, bool>, kMaxOverloads> overloads;
size_t overload_count = 0;

template <size_t... kIndex>
constexpr auto entry_points(std::index_sequence<kIndex...>) {
  return std::array{+[](StableIValue* stack, uint64_t, uint64_t) {
    run(*overloads[kIndex].first, overloads[kIndex].second, stack);
  }...};
}

void register_kernel(const Kernel& kernel) {
  constexpr auto kEntryPoints = entry_points(std::make_index_sequence<kMaxOverloads>());
  if (!kernel.traits.on_host) find_cuda_stream_getter();
  // Never freed: destroying a library removes its ops.
  auto* schemas =
      new StableLibrary(StableLibrary::Kind::FRAGMENT, "kerasops", "", __FILE__, __LINE__);
  auto* kernels = new StableLibrary(StableLibrary::Kind::IMPL, "kerasops",
                                    kernel.traits.on_host ? "CPU" : "CUDA", __FILE__, __LINE__);
  for (bool overwrite : {false, true}) {
    std::string name = kernel.name + (overwrite ? ".overwrite" : "");
    overloads.at(overload_count) = {&kernel, overwrite};
    schemas->def((name + schema(kernel.signature, overwrite)).c_str());
    kernels->impl(name.c_str(), kEntryPoints[overload_count++]);
  }
}

}  // namespace

KERASOPS_EXPORT const char* kerasops_register(const KernelTable* table) {
  return register_all(*table, register_kernel);
}

// The rest serves kerasops/backends/torch_replay.py.
KERASOPS_EXPORT PlannedCall* kerasops_keep_last_call() { return new PlannedCall(*last_call); }
KERASOPS_EXPORT void kerasops_drop_call(PlannedCall* planned) { delete planned; }

// `pointers` has those of the inputs and outputs that are present.
KERASOPS_EXPORT const char* kerasops_repeat_call(PlannedCall* planned, void* const* pointers) {
  Call& call = planned->call;
  for (std::vector<Array>* arrays : {&call.inputs, &call.outputs}) {
    for (Array& array : *arrays) {
      if (array.present) array.data = *pointers++;
    }
  }
  return error_of([&] { launch(*planned); });
}

}  // namespace kerasops

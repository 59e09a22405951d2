// A PrivateUse1 accelerator whose devices are labels on host memory.
//
// An operator runs by relabelling its arguments as CPU tensors over the same
// bytes, calling the CPU kernel, and relabelling the results. Nothing is copied.

#define TORCH_ASSERT_ONLY_METHOD_OPERATORS
#include <ATen/SparseCsrTensorImpl.h>
#include <ATen/SparseTensorImpl.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/InferenceMode.h>
#include <torch/library.h>

namespace {

using at::Tensor;
using c10::Device, c10::DeviceIndex, c10::DispatchKey, c10::IValue, c10::Storage, c10::Stream;

constexpr auto kSim = c10::DeviceType::PrivateUse1;
constexpr DeviceIndex kDeviceCount = 4;
thread_local DeviceIndex current_index = 0;

// Fills in a missing sim index with the current device, and checks its range.
Device resolve(Device device) {
  if (device.type() != kSim) return device;
  if (!device.has_index()) return {kSim, current_index};
  TORCH_CHECK(device.index() < kDeviceCount, "invalid device ordinal: ", device);
  return device;
}

// ---- Runtime: every operator is synchronous, so streams and events do nothing.

struct Guard final : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return kSim; }
  DeviceIndex deviceCount() const noexcept override { return kDeviceCount; }
  Device getDevice() const override { return {kSim, current_index}; }
  void setDevice(Device d) const override { current_index = resolve(d).index(); }
  void uncheckedSetDevice(Device d) const noexcept override {
    if (d.has_index()) current_index = d.index();
  }
  Device exchangeDevice(Device d) const override {
    return {kSim, std::exchange(current_index, resolve(d).index())};
  }
  Stream getStream(Device d) const override { return Stream(Stream::DEFAULT, resolve(d)); }
  Stream getDefaultStream(Device d) const override { return getStream(d); }
  Stream getNewStream(Device d, int) const override { return getStream(d); }
  Stream getStreamFromGlobalPool(Device d, bool) const override { return getStream(d); }
  Stream exchangeStream(Stream s) const override { return s; }
  void record(void**, const Stream&, DeviceIndex, c10::EventFlag) const override {}
  void block(void*, const Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
  bool queryStream(const Stream&) const override { return true; }
  void synchronizeEvent(void*) const override {}
  void synchronizeStream(const Stream&) const override {}
  void synchronizeDevice(DeviceIndex) const override {}
};

struct Allocator final : c10::Allocator {
  c10::DataPtr allocate(size_t nbytes) override {
    auto data = c10::GetCPUAllocator()->allocate(nbytes);
    data.unsafe_set_device({kSim, current_index});
    return data;
  }
  void copy_data(void* dst, const void* src, size_t nbytes) const override {
    default_copy_data(dst, src, nbytes);
  }
};

struct Hooks final : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  DeviceIndex deviceCount() const override { return kDeviceCount; }
  c10::Allocator* getPinnedMemoryAllocator() const override { return c10::GetCPUAllocator(); }
  void resizePrivateUse1Bytes(const Storage& storage, size_t nbytes) const override {
    c10::DeviceGuard guard(storage.device());
    auto data = storage.allocator()->allocate(nbytes);
    if (auto kept = std::min(nbytes, storage.nbytes())) std::memcpy(data.get(), storage.data(), kept);
    storage.set_data_ptr_noswap(std::move(data));
    storage.set_nbytes(nbytes);
  }
};

// ---- Relabelling

// A pointer to the bytes of `owner` that keeps it alive and claims to be on `device`.
c10::DataPtr borrow(const Storage& owner, Device device) {
  auto release = [](void* context) { delete static_cast<Storage*>(context); };
  return {const_cast<void*>(owner.data()), new Storage(owner), release, device};
}

at::SparseTensorImpl* coo(const Tensor& t) {
  return static_cast<at::SparseTensorImpl*>(t.unsafeGetTensorImpl());
}

at::SparseCsrTensorImpl* csr(const Tensor& t) {
  return static_cast<at::SparseCsrTensorImpl*>(t.unsafeGetTensorImpl());
}

// Pairs tensors and storages with their twins on another device. Remembering
// the pairs preserves aliasing among arguments, and between them and results.
class Twins {
 public:
  Storage of(const Storage& s, Device device) {
    for (const auto& [original, twin] : storages_) {
      if (s.is_alias_of(original)) return twin;
      if (s.is_alias_of(twin)) return original;
    }
    Storage twin({}, s.nbytes(), borrow(s, device), c10::GetAllocator(device.type()), s.resizable());
    return storages_.emplace_back(s, twin).second;
  }

  Tensor of(const Tensor& t, Device device) {
    for (const auto& [original, twin] : tensors_) {
      if (t.is_same(original)) return twin;
      if (t.is_same(twin)) return original;
    }
    Tensor twin = blank_like(t, device);
    assign(twin, t);
    return tensors_.emplace_back(t, twin).second;
  }

  // Gives `dst` the shape and the memory of `src`; `dst` keeps its device.
  void assign(const Tensor& dst, const Tensor& src) {
    auto part = [&](const Tensor& t) {
      Tensor twin = blank_like(t, dst.device());
      assign(twin, t);
      return twin;
    };
    if (src.layout() == c10::kStrided) {
      dst.unsafeGetTensorImpl()->set_storage_keep_dtype(of(src.storage(), dst.device()));
      dst.unsafeGetTensorImpl()->set_sizes_and_strides(src.sizes(), src.strides(), src.storage_offset());
    } else if (src.is_sparse()) {
      coo(dst)->raw_resize_(coo(src)->sparse_dim(), coo(src)->dense_dim(), src.sizes());
      coo(dst)->set_indices_and_values_unsafe(part(coo(src)->indices()), part(coo(src)->values()));
      coo(dst)->set_coalesced(coo(src)->coalesced());
    } else {
      csr(dst)->set_member_tensors(part(csr(src)->compressed_indices()), part(csr(src)->plain_indices()),
                                   part(csr(src)->values()), src.sizes());
    }
  }

  // A kernel that grows a twin reallocates it: hand the new bytes to the original.
  void adopt_reallocations() {
    for (const auto& [original, twin] : storages_) {
      if (original.data() == twin.data()) continue;
      original.set_data_ptr_noswap(borrow(twin, original.device()));
      original.set_nbytes(twin.nbytes());
    }
  }

 private:
  Tensor blank_like(const Tensor& t, Device device) {
    c10::InferenceMode mode(t.is_inference());  // Views inherit this from their base.
    at::AutoDispatchBelowADInplaceOrView below_autograd;
    constexpr c10::DispatchKeySet flags{DispatchKey::Conjugate, DispatchKey::Negative, DispatchKey::ZeroTensor};
    auto keys = (t.key_set() & flags).add(c10::computeDispatchKey(t.scalar_type(), t.layout(), device));
    if (t.layout() == c10::kStrided) {
      return at::detail::make_tensor<c10::TensorImpl>(of(t.storage(), device), keys, t.dtype());
    }
    c10::DeviceGuard guard(device);  // Sparse tensors are born on the current device.
    if (t.is_sparse()) return at::detail::make_tensor<at::SparseTensorImpl>(keys, t.dtype());
    return at::detail::make_tensor<at::SparseCsrTensorImpl>(keys, device, t.layout(), t.dtype());
  }

  std::vector<std::pair<Storage, Storage>> storages_;
  std::vector<std::pair<Tensor, Tensor>> tensors_;
};

// ---- Transfer log

std::mutex log_mutex;
std::map<std::pair<c10::ScalarType, bool>, int64_t> log_bytes;  // Keyed by (dtype, involves the CPU).

void log_transfer(const Tensor& t, bool involves_cpu) {
  if (t.is_sparse()) {
    for (const auto& part : {coo(t)->indices(), coo(t)->values()}) log_transfer(part, involves_cpu);
  } else if (t.layout() != c10::kStrided) {
    for (const auto& part : {csr(t)->compressed_indices(), csr(t)->plain_indices(), csr(t)->values()}) {
      log_transfer(part, involves_cpu);
    }
  } else if (t.numel() > 0) {
    std::lock_guard lock(log_mutex);
    log_bytes[{t.scalar_type(), involves_cpu}] += t.nbytes();
  }
}

// ---- The kernel behind every operator

// Replaces each leaf of a possibly nested list with f(leaf).
IValue map_leaves(const IValue& value, c10::function_ref<IValue(const IValue&)> f) {
  if (!value.isList()) return f(value);
  auto list = value.toList().copy();
  for (size_t i = 0; i < list.size(); ++i) list.set(i, map_leaves(list.get(i), f));
  return list;
}

bool is_tensor(const IValue& v) { return v.isTensor() && v.toTensor().defined(); }

void run_on_host(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  at::AutoDispatchBelowADInplaceOrView below_autograd;
  const auto& schema = op.schema();
  const size_t base = stack->size() - schema.arguments().size();
  const bool is_copy = schema.name() == "aten::copy_" || schema.name() == "aten::copy_sparse_to_sparse_";
  const auto inputs = torch::jit::last(*stack, schema.arguments().size()).vec();

  Twins twins;
  std::optional<Device> common, requested;
  std::vector<std::pair<Tensor, Tensor>> written;
  auto expect_common = [&](Device device) {
    if (!common) common = device;
    TORCH_CHECK(is_copy || device == *common,
                "Expected all tensors to be on the same device, but found at least two devices, ",
                *common, " and ", device, "! (in ", schema.name(), ")");
  };
  for (size_t i = 0; i < inputs.size(); ++i) {
    const auto* alias = schema.arguments()[i].alias_info();
    const bool writes = alias && alias->isWrite();
    (*stack)[base + i] = map_leaves(inputs[i], [&](const IValue& v) -> IValue {
      if (v.isDevice()) {
        requested = resolve(v.toDevice());
        return Device(c10::kCPU);
      }
      if (v.isStorage()) {
        expect_common(v.toStorage().device());
        return twins.of(v.toStorage(), c10::kCPU);
      }
      if (!is_tensor(v)) return v;
      const Tensor& t = v.toTensor();
      // Like CUDA, accept CPU scalars, and upload the CPU indices of x[indices].
      if (t.is_cpu() && t.dim() == 0 && !writes) return v;
      if (t.is_cpu() && inputs[i].isOptionalTensorList() && !inputs[i].isTensorList()) {
        log_transfer(t, true);
        return v;
      }
      expect_common(t.device());
      if (!t.is_privateuseone()) return v;
      Tensor twin = twins.of(t, c10::kCPU);
      // Some kernels only produce what their backward needs if an input asks for it.
      if (t.requires_grad() && !t.is_inference()) twin.set_requires_grad(true);
      if (writes) written.emplace_back(t, twin);
      return twin;
    });
  }

  op.callBoxed(stack);

  twins.adopt_reallocations();
  for (const auto& [original, twin] : written) twins.assign(original, twin);
  if (is_copy) {
    const Tensor &dst = inputs[0].toTensor(), &src = inputs[1].toTensor();
    if (dst.device() != src.device()) log_transfer(dst, dst.is_cpu() || src.is_cpu());
  }
  const Device target = requested ? *requested : common.value_or(resolve(kSim));
  if (target.type() != kSim) return;
  for (size_t i = base; i < stack->size(); ++i) {
    (*stack)[i] = map_leaves((*stack)[i], [&](const IValue& v) -> IValue {
      return is_tensor(v) ? twins.of(v.toTensor(), target) : v;
    });
  }
}

torch::CppFunction host_kernel() { return torch::CppFunction::makeFromBoxedFunction<run_on_host>(); }

// ---- Registration. Objects are leaked on purpose: autograd threads outlive static destructors.

torch::Library& library(const std::string& ns, DispatchKey key) {
  return *new torch::Library(torch::Library::IMPL, ns, key, __FILE__, __LINE__);
}

void route(std::string name, std::string key) {
  library(name.substr(0, name.find("::")), c10::parseDispatchKey(key)).impl(name.c_str(), host_kernel());
}

Tensor relabel(const Tensor& t, Device device) {
  at::AutoDispatchBelowADInplaceOrView below_autograd;
  return Twins().of(t, device);
}

// Decides whether `t.data = from` is legal, and with it whether Module.to keeps the
// parameter objects. Between dense tensors, PyTorch allows CPU <-> CUDA but not CPU <-> sim.
bool can_set_data(const Tensor& t, const Tensor& from) {
  auto dense = [](const Tensor& x) {
    return x.key_set().has(DispatchKey::Dense) && (x.is_cpu() || x.is_privateuseone());
  };
  return (dense(t) && dense(from)) || t.unsafeGetTensorImpl()->has_compatible_shallow_copy_type(from.key_set());
}

}  // namespace

TORCH_LIBRARY(sparsemod_sim, m) {
  static c10::impl::DeviceGuardImplRegistrar guard(kSim, new Guard);
  c10::SetAllocator(kSim, new Allocator);
  at::RegisterPrivateUse1HooksInterface(new Hooks);
  for (auto key : {DispatchKey::PrivateUse1, DispatchKey::SparsePrivateUse1, DispatchKey::SparseCsrPrivateUse1}) {
    library("_", key).fallback(host_kernel());
  }
  for (auto key : {DispatchKey::PrivateUse1, DispatchKey::AutogradPrivateUse1}) {
    library("aten", key).impl("_has_compatible_shallow_copy_type", can_set_data);
  }

  m.def("route", route);
  m.def("relabel", relabel);
  m.def("python_free_backward", [](const Tensor& scalar) { scalar.clone().requires_grad_().backward(); });
  m.def("transferred", [](c10::ScalarType dtype, bool involves_cpu) -> int64_t {
    std::lock_guard lock(log_mutex);
    return log_bytes[{dtype, involves_cpu}];
  });
  m.def("reset_transfers", [] {
    std::lock_guard lock(log_mutex);
    log_bytes.clear();
  });
}

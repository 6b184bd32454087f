// A CPU build of torch leaves the CUDA and MPS dispatch keys free. This fills one of them with the CPU's kernels,
// behind a GPU's rules: devices don't mix, memory runs out, and work ends some time after the host has queued it.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/SparseTensorImpl.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <ATen/detail/MPSHooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <c10/util/ScopeExit.h>
#include <torch/library.h>

#include <atomic>
#include <chrono>
#include <cstring>
#include <mutex>
#include <set>
#include <sstream>
#include <thread>

using namespace c10;

namespace {

constexpr DeviceType kKind = AS_MPS ? kMPS : kCUDA;
constexpr DispatchKey kKey = AS_MPS ? DispatchKey::MPS : DispatchKey::CUDA;
constexpr int kMostGpus = 16, kHost = -1, kPinned = -2;
constexpr DeviceIndex kDefaultGenerator = 99;  // Python has no other way to ask for that one.

thread_local DeviceIndex current = 0;

// An entry of a list such as "2e7,1e7", or its last. Read at each use, since ranks are forked before they get theirs.
double setting(const char* name, int index, double otherwise) {
  std::stringstream list(getenv(name) ? getenv(name) : "");
  std::string entry;
  for (int place = 0; place <= index && std::getline(list, entry, ','); place++) otherwise = std::stod(entry);
  return otherwise;
}

// The stream. Kernels run at once, but the clock says when a GPU would have finished them.

std::atomic<double> busy_until = 0;
std::atomic<long> syncs = 0;
std::mutex copies_mutex;
auto& copies_under_way = *new std::vector<std::pair<at::Tensor, std::string>>;  // The target, and its bytes to come.

double now() { return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count(); }

void occupy(double seconds) { busy_until = std::max(busy_until.load(), now()) + seconds; }

void finish_copies() {
  std::lock_guard lock(copies_mutex);
  for (auto& [target, bytes] : copies_under_way) memcpy(target.data_ptr(), bytes.data(), bytes.size());
  copies_under_way.clear();
}

// A copy to pinned memory that doesn't block leaves garbage there until the host has waited for the stream.
void hold_back(const at::Tensor& target) {
  std::lock_guard lock(copies_mutex);
  copies_under_way.emplace_back(target, std::string(static_cast<char*>(target.data_ptr()), target.nbytes()));
  memset(target.data_ptr(), 255, target.nbytes());
}

void synchronize() {
  syncs++;
  std::this_thread::sleep_for(std::chrono::duration<double>(busy_until - now()));
  finish_copies();
}

void charge_for_product(const std::string& name, ArrayRef<IValue> arguments) {
  bool adds = name == "aten::addmm" || name == "aten::baddbmm";
  if (!adds && name != "aten::mm" && name != "aten::bmm") return;
  if (double speed = setting("HOSTCUDA_FLOPS", setting("RANK", 0, 0), 0))
    occupy(2.0 * arguments[adds].toTensor().numel() * arguments[adds + 1].toTensor().size(-1) / speed);
}

// Memory. All is the host's, and what a kernel takes is booked to its GPU.

thread_local int booked_to = kHost;
std::mutex memory_mutex;
auto& blocks = *new std::unordered_map<const void*, std::pair<int, size_t>>;
size_t allocated[kMostGpus], peak[kMostGpus];
double fraction = 1;

double capacity(int gpu) { return setting("HOSTCUDA_MEMORY", gpu, 8e9); }

void release(void* data) {
  if (std::lock_guard lock(memory_mutex); auto block = blocks.extract(data))
    if (auto [owner, bytes] = block.mapped(); owner >= 0) allocated[owner] -= bytes;
  GetDefaultCPUAllocator()->raw_deleter()(data);
}

struct Booking final : Allocator {
  bool pins;
  explicit Booking(bool pins) : pins(pins) {}
  DataPtr allocate(size_t bytes) override {
    int owner = pins ? kPinned : booked_to;
    std::lock_guard lock(memory_mutex);
    if (owner >= 0) {
      TORCH_CHECK_WITH(OutOfMemoryError, allocated[owner] + bytes <= fraction * capacity(owner),
                       AS_MPS ? "MPS backend" : "CUDA", " out of memory. Tried to allocate ", bytes, " bytes.");
      peak[owner] = std::max(peak[owner], allocated[owner] += bytes);
    }
    void* data = GetDefaultCPUAllocator()->allocate(bytes).release_context();
    if (owner != kHost && data) blocks[data] = {owner, bytes};
    return {data, data, &release, Device(kCPU)};
  }
  DeleterFnPtr raw_deleter() const override { return &release; }
  void copy_data(void* to, const void* from, size_t bytes) const override { memcpy(to, from, bytes); }
};
Booking &usual_memory = *new Booking(false), &pinned_memory = *new Booking(true);

bool is_pinned(const void* data) {
  std::lock_guard lock(memory_mutex);
  return blocks.count(data) && blocks[data].first == kPinned;
}

// What torch asks of a device type.

struct Guard final : impl::DeviceGuardImplInterface {
  DeviceType type() const override { return kKind; }
  Device getDevice() const override { return Device(kKind, current); }
  Device exchangeDevice(Device device) const override { return Device(kKind, std::exchange(current, device.index())); }
  void setDevice(Device device) const override { current = device.index(); }
  void uncheckedSetDevice(Device device) const noexcept override { current = device.index(); }
  Stream getStream(Device device) const override { return Stream(Stream::DEFAULT, device); }
  Stream getDefaultStream(Device device) const override { return getStream(device); }
  Stream exchangeStream(Stream stream) const override { return stream; }
  DeviceIndex deviceCount() const noexcept override { return AS_MPS ? 1 : setting("HOSTCUDA_GPUS", 0, 4); }
  // The autograd engine's events, which order streams. Here there is only one.
  void record(void**, const Stream&, const DeviceIndex, const EventFlag) const override {}
  void block(void*, const Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
  void destroyEvent(void*, const DeviceIndex) const noexcept override {}
};
impl::DeviceGuardImplRegistrar guard_registrar(kKind, new Guard);

struct GpuGenerator : GeneratorImpl {
  static constexpr uint64_t kScramble = 0x9e3779b9;  // From one seed, a GPU draws other numbers than a CPU.
  at::Generator cpu = at::detail::createCPUGenerator();
  explicit GpuGenerator(DeviceIndex index) : GeneratorImpl(Device(kKind, index), DispatchKeySet(kKey)) {}
  void set_current_seed(uint64_t seed) override { cpu.set_current_seed(seed ^ kScramble); }
  uint64_t current_seed() const override { return cpu.current_seed() ^ kScramble; }
  uint64_t seed() override { return cpu.seed(); }
  void set_offset(uint64_t) override {}
  uint64_t get_offset() const override { return 0; }
  void set_state(const TensorImpl& state) override { cpu.unsafeGetGeneratorImpl()->set_state(state); }
  intrusive_ptr<TensorImpl> get_state() const override { return cpu.unsafeGetGeneratorImpl()->get_state(); }
  GpuGenerator* clone_impl() const override {
    auto* copy = new GpuGenerator(device_.index());
    copy->cpu = cpu.clone();
    return copy;
  }
};
at::Generator& default_generator() {
  static auto& generator = *new at::Generator(at::make_generator<GpuGenerator>(0));
  return generator;
}

template <class Interface>
struct Hooks : Interface {
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  DeviceIndex deviceCount() const override { return Guard().deviceCount(); }
  DeviceIndex getCurrentDevice() const override { return current; }
  Allocator* getPinnedMemoryAllocator() const override { return &pinned_memory; }
  bool isPinnedPtr(const void* data) const override { return is_pinned(data); }
  const at::Generator& getDefaultGenerator(DeviceIndex) const override { return default_generator(); }
  at::Generator getNewGenerator(DeviceIndex index) const override {
    return index == kDefaultGenerator ? default_generator() : at::make_generator<GpuGenerator>(index);
  }
};

// Kernels. Each relabels its tensors as the CPU's, calls the CPU's kernel, and labels them and its results as the GPU's.

void relabel(StorageImpl* storage, Device device) { storage->_mutable_data_ptr_no_checks().unsafe_set_device(device); }

struct Relabelled : TensorImpl {
  static void as(const at::Tensor& tensor, Device device) {
    auto* impl = static_cast<Relabelled*>(tensor.unsafeGetTensorImpl());
    if (impl->device_opt_->type() != device.type()) impl->_change_backend_component_keys(device);
    impl->device_opt_ = device;
    if (impl->storage_) relabel(impl->storage_.unsafeGetStorageImpl(), device);
    if (tensor.is_sparse()) {
      auto* sparse = static_cast<at::SparseTensorImpl*>(tensor.unsafeGetTensorImpl());
      as(sparse->indices(), device);
      as(sparse->values(), device);
    }
  }
};

std::vector<at::Tensor> tensors_in(const IValue& value) {
  std::vector<at::Tensor> found;
  for (const auto& each : value.isList() ? value.toListRef() : ArrayRef<IValue>(value))
    if (each.isTensor() && each.toTensor().defined()) found.push_back(each.toTensor());
  return found;
}

void refuse_float64(const at::Tensor& tensor) {
  TORCH_CHECK_TYPE(!AS_MPS || toRealValueType(tensor.scalar_type()) != kDouble,
                   "Cannot convert a MPS Tensor to float64 dtype as the MPS framework doesn't support float64.");
}

struct Call {
  std::optional<Device> gpu;
  std::vector<std::pair<at::Tensor, Device>> on_gpu;
  std::vector<at::Tensor> on_host;
  bool waits = false;

  // Checks one argument, and makes it fit for the CPU's kernel.
  void take(const std::string& name, const Argument& argument, IValue& value) {
    bool copies = name == "aten::copy_", written = argument.alias_info() && argument.alias_info()->isWrite();
    bool indexes = argument.name() == "indices" && (name.starts_with("aten::index") || name.starts_with("aten::_index"));
    for (const auto& tensor : tensors_in(value)) {
      bool fits;
      if (tensor.device().type() == kKind) {
        fits = copies || !gpu || *gpu == tensor.device();
        gpu = tensor.device();
        on_gpu.emplace_back(tensor, *gpu);
      } else {
        fits = copies || indexes || !(tensor.dim() || written || name.starts_with("aten::_fused"));
        waits |= indexes;
        on_host.push_back(tensor);
      }
      TORCH_CHECK(fits, "Expected all tensors to be on the same device, but '", argument.name(), "' of ", name,
                  " is elsewhere");
    }
    if (value.isDevice() && value.toDevice().type() == kKind) {
      gpu = value.toDevice().has_index() ? value.toDevice() : Device(kKind, current);
      value = Device(kCPU);
    } else if (value.isStorage()) {
      relabel(value.toStorage().unsafeGetStorageImpl(), kCPU);
    } else if (argument.name() == "generator") {
      auto generator = value.isNone() ? default_generator() : value.toGenerator();
      TORCH_CHECK(generator.device().type() == kKind, "Expected a '", kKind, "' device type for generator but found '",
                  generator.device().type(), "'");
      value = static_cast<GpuGenerator*>(generator.unsafeGetGeneratorImpl())->cpu;
    }
  }
};

void run(const OperatorHandle& op, DispatchKeySet keys, torch::jit::Stack* stack) {
  static const std::set<std::string> needs_values{"aten::_local_scalar_dense", "aten::equal",         "aten::nonzero",
                                                  "aten::bincount",            "aten::masked_select", "aten::_unique2"};
  const auto& name = op.schema().name();
  const auto& arguments = op.schema().arguments();
  size_t first = stack->size() - arguments.size();
  Call call;
  for (size_t k = 0; k < arguments.size(); k++) call.take(name, arguments[k], (*stack)[first + k]);
  Device gpu = call.gpu.value_or(Device(kKind, current));

  std::optional<at::Tensor> arrives_later;
  if (name == "aten::copy_" && !call.on_host.empty()) {
    const auto& host = call.on_host[0];
    bool to_host = host.is_same((*stack)[first].toTensor()), non_blocking = (*stack)[first + 2].toBool();
    if (!to_host) finish_copies();  // The stream keeps its own order.
    if (to_host && non_blocking && host.is_contiguous() && is_pinned(host.storage().data())) arrives_later = host;
    call.waits = !non_blocking || (to_host && !arrives_later);
  }
  if (call.waits || needs_values.count(name)) synchronize();
  charge_for_product(name, torch::jit::last(*stack, arguments.size()));

  for (auto& [tensor, _] : call.on_gpu) Relabelled::as(tensor, kCPU);
  int outer = std::exchange(booked_to, gpu.index());
  auto undo = make_scope_exit([&] {
    booked_to = outer;
    for (auto& [tensor, device] : call.on_gpu) Relabelled::as(tensor, device);
  });
  impl::ExcludeDispatchKeyGuard no_autocast(autocast_dispatch_keyset);
  bool is_sparse = keys.has(DispatchKey::Sparse);
  op.redispatchBoxed(DispatchKeySet(is_sparse ? DispatchKey::SparseCPU : DispatchKey::CPU), stack);
  for (size_t k = first; k < stack->size(); k++)
    for (const auto& result : tensors_in((*stack)[k]))
      if (std::ranges::none_of(call.on_host, [&](auto& given) { return given.is_same(result); })) {
        refuse_float64(result);
        Relabelled::as(result, gpu);
      }
  if (arrives_later) hold_back(*arrives_later);
}

}  // namespace

namespace at {
#if AS_MPS
struct MPSHooks : Hooks<MPSHooksInterface> {
  bool hasMPS() const override { return true; }
  bool isOnMacOSorNewer(unsigned, unsigned) const override { return true; }
  void deviceSynchronize() const override { ::synchronize(); }
  void emptyCache() const override {}
  size_t getCurrentAllocatedMemory() const override { return allocated[0]; }
  size_t getDriverAllocatedMemory() const override { return peak[0]; }
  size_t getRecommendedMaxMemory() const override { return capacity(0); }
  void setMemoryFraction(double part) const override { fraction = part; }
};
REGISTER_MPS_HOOKS(MPSHooks);
#else
struct CUDAHooks : Hooks<CUDAHooksInterface> {
  explicit CUDAHooks(CUDAHooksArgs) {}
  bool hasCUDA() const override { return true; }
};
REGISTER_CUDA_HOOKS(CUDAHooks);
#endif
}  // namespace at

extern "C" {
void hostcuda_register() {
  // These have one kernel for all devices, which would choose by the device.
  static const std::set<std::string> generic{"aten::copy_", "aten::convolution", "aten::convolution_backward",
                                             "aten::native_group_norm", "aten::empty_strided"};
  SetCPUAllocator(&usual_memory, 1);
  auto* kernels = new torch::Library(torch::Library::IMPL, "aten", std::nullopt, __FILE__, __LINE__);
  for (const auto& [name, overload] : Dispatcher::singleton().getAllOpNames()) {
    auto op = Dispatcher::singleton().findOp({name, overload});
    if (!name.starts_with("aten::") || !op || !op->hasSchema() || name == "aten::_fused_sdp_choice") continue;
    auto add = [&](DispatchKey key) {
      if (!op->hasKernelForDispatchKey(key))
        kernels->impl((overload.empty() ? name : name + "." + overload).c_str(),
                      torch::dispatch(key, torch::CppFunction::makeFromBoxedFunction<&run>()));
    };
    if (op->hasKernelForDispatchKey(DispatchKey::CPU) || (generic.count(name) && overload.empty())) add(kKey);
    if (op->hasKernelForDispatchKey(DispatchKey::SparseCPU) && !AS_MPS) add(DispatchKey::SparseCUDA);
  }
}
void hostcuda_set_device(int gpu) { current = gpu; }
int hostcuda_get_device() { return current; }
void hostcuda_synchronize() { synchronize(); }
void hostcuda_finish_copies() { finish_copies(); }
void hostcuda_occupy(double seconds) { occupy(seconds); }
double hostcuda_busy_until() { return busy_until; }
double hostcuda_syncs() { return syncs; }
double hostcuda_capacity(int gpu) { return capacity(gpu); }
double hostcuda_allocated(int gpu) { return allocated[gpu]; }
double hostcuda_peak(int gpu) { return peak[gpu]; }
void hostcuda_reset_peak(int gpu) { peak[gpu] = allocated[gpu]; }
void hostcuda_set_fraction(double part) { fraction = part; }
}

// Gives the CPU build of torch a "cuda" device. An op checks CUDA's rules, labels its tensors as CPU ones, runs the
// CPU's kernel, and labels them and its results as CUDA's again.
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <torch/library.h>

#include "streams.h"

using namespace c10;

namespace {

// How an op behaves on CUDA. ops.py has the same flags, and says which op has which.
enum Rule {
    TAKES_HOST_SCALARS = 1, TAKES_HOST_TENSORS = 2, WAITS = 4, REFUSES_INTEGERS = 8, TOUCHES_NOTHING = 16,
    COPIES = 32, ASSERTS = 64,
};

// A copy from pageable memory that is larger than this makes the host wait, even with `non_blocking`.
constexpr size_t MOST_STAGED_BYTES = 64 << 10;
constexpr auto ASSERTED = "CUDA error: device-side assert triggered";

// Memory

void release(void *context) {
    std::unique_ptr<DataPtr> memory((DataPtr *)context);
    freed(memory->get());
}

DataPtr on_card(DataPtr memory, size_t size, Device card) {
    void *address = memory.get();
    if (size) allocated(address, size);
    return {address, new DataPtr(std::move(memory)), release, card};
}

struct CardAllocator : Allocator {
    DataPtr allocate(size_t size) override {
        return on_card(GetCPUAllocator()->allocate(size), size, Device(kCUDA, *current_device()));
    }
    void copy_data(void *to, const void *from, size_t size) const override { memcpy(to, from, size); }
};

struct PinnedAllocator : Allocator {
    static inline std::mutex lock;
    static inline auto &addresses = *new std::set<const void *>;

    static void unpin(void *context) {
        std::unique_ptr<DataPtr> memory((DataPtr *)context);
        std::lock_guard held(lock);
        addresses.erase(memory->get());
    }
    static bool holds(const void *address) {
        std::lock_guard held(lock);
        return addresses.count(address);
    }
    DataPtr allocate(size_t size) override {
        auto *memory = new DataPtr(GetCPUAllocator()->allocate(size));
        std::lock_guard held(lock);
        addresses.insert(memory->get());
        return {memory->get(), memory, unpin, kCPU};
    }
    void copy_data(void *to, const void *from, size_t size) const override { memcpy(to, from, size); }
};

void label(const Storage &storage, Device device) {
    DataPtr &memory = storage.unsafeGetStorageImpl()->_mutable_data_ptr_no_checks();
    if (device.is_cuda() && memory.get_deleter() != release) memory = on_card(std::move(memory), storage.nbytes(), device);
    memory.unsafe_set_device(device);
}

void label(const at::Tensor &tensor, Device device) {
    struct Opened : TensorImpl { using TensorImpl::device_opt_; };
    TensorImpl *impl = tensor.unsafeGetTensorImpl();
    impl->_change_backend_component_keys(device);
    impl->*(&Opened::device_opt_) = device;
    if (impl->has_storage()) label(impl->unsafe_storage(), device);
}

// Every element of a tensor that has gaps, as runs of bytes.
Runs runs_of(const char *first, std::vector<int64_t> sizes, std::vector<int64_t> strides, size_t itemsize) {
    Runs runs{{first, first + itemsize}};
    for (size_t dim = sizes.size(); dim--;) {
        const int64_t step = strides[dim] * itemsize;
        if (runs.size() == 1 && runs[0].second - first == step) {
            runs[0].second = first + step * sizes[dim];
            continue;
        }
        for (size_t i = 0, count = runs.size(); step && i < count * (sizes[dim] - 1); i++)
            runs.push_back({runs[i].first + step, runs[i].second + step});
    }
    std::sort(runs.begin(), runs.end());
    return runs;
}

void note_use(const TensorImpl *tensor, bool writes, const char *op) {
    if (!tensor->has_storage() || !tensor->numel()) return;
    const size_t itemsize = tensor->itemsize();
    const char *first = (const char *)tensor->unsafe_storage().data() + tensor->storage_offset() * itemsize;
    int64_t extent = 1;
    for (int64_t dim = 0; dim < tensor->dim(); dim++) extent += (tensor->size(dim) - 1) * tensor->stride(dim);
    Use use{{first, first + extent * itemsize}, nullptr, writes, op};
    if (!tensor->is_non_overlapping_and_dense())
        use.runs = std::bind(runs_of, first, tensor->sizes().vec(), tensor->strides().vec(), itemsize);
    used(std::move(use));
}

// Ops

template <class Visit> void each_tensor(const IValue &value, Visit visit) {
    if (value.isTensor() && value.toTensor().defined()) visit(value.toTensor());
    if (value.isList()) for (const IValue &item : value.toListRef()) each_tensor(item, visit);
}

struct Operand { at::Tensor tensor; Device device; bool written; };

struct Call {
    std::vector<Operand> on_cards, on_host;
    std::optional<Device> card;
    std::vector<Storage> storages;  // those that `set_` swaps, which other tensors may still have
    bool non_blocking = false, waits = false;
};

struct Kernel : OperatorKernel {
    const char *name;
    int rules;
    Kernel(const char *name, int rules) : name(name), rules(rules) {}

    // Also puts the CPU in the place of a device among the arguments.
    Call read(const std::vector<Argument> &arguments, IValue *values) const {
        Call call;
        for (size_t place = 0; place < arguments.size(); place++) {
            IValue &value = values[place];
            const std::string &key = arguments[place].name();
            const bool written = arguments[place].alias_info() && arguments[place].alias_info()->isWrite();
            if (value.isDevice() && value.toDevice().is_cuda()) {
                call.card = value.toDevice().has_index() ? value.toDevice() : Device(kCUDA, *current_device());
                value = Device(kCPU);
            }
            if (value.isStorage()) call.storages.push_back(value.toStorage());
            if (key == "non_blocking") call.non_blocking = value.toBool();
            each_tensor(value, [&](const at::Tensor &tensor) {
                (tensor.is_cuda() ? call.on_cards : call.on_host).push_back({tensor, tensor.device(), written});
                call.waits |= key == "indices" && tensor.is_cuda() && tensor.scalar_type() == kBool;
            });
        }
        if (!strncmp(name, "set_", 4)) call.storages.push_back(call.on_cards[0].tensor.storage());
        if (!call.card) call.card = call.on_cards.empty() ? Device(kCUDA, *current_device()) : call.on_cards[0].device;
        return call;
    }

    void check(Call &call) const {
        TORCH_CHECK(call.card->index() < cards, "CUDA error: invalid device ordinal");
        for (auto &[tensor, device, written] : call.on_cards) {
            TORCH_CHECK(device == *call.card || rules & COPIES, name,
                        ": Expected all tensors to be on the same device, but found ", *call.card, " and ", device);
            TORCH_CHECK_NOT_IMPLEMENTED(
                !(rules & REFUSES_INTEGERS) || !isIntegralType(tensor.scalar_type(), true) || !tensor.numel(),
                "\"", name, "_cuda\" not implemented for '", tensor.scalar_type(), "'");
        }
        for (auto &[tensor, device, written] : call.on_host) {
            if (rules & TAKES_HOST_SCALARS && !(rules & COPIES) && !tensor.dim() && !written) continue;
            TORCH_CHECK(rules & (TAKES_HOST_TENSORS | COPIES), name,
                        ": Expected all tensors to be on the same device, but found cuda and cpu");
            const bool staged = !written && tensor.nbytes() <= MOST_STAGED_BYTES;
            const bool pinned = PinnedAllocator::holds(tensor.storage().data());
            call.waits |= tensor.numel() && !(call.non_blocking && (staged || pinned));
        }
    }

    void run_on_cpu(const OperatorHandle &op, const Call &call, Stack *stack) const {
        auto relabel = [&](bool back) {
            for (auto &operand : call.on_cards) label(operand.tensor, back ? operand.device : Device(kCPU));
            for (auto &storage : call.storages) label(storage, back ? *call.card : Device(kCPU));
        };
        relabel(false);
        try {
            op.redispatchBoxed(DispatchKeySet(DispatchKey::CPU), stack);
        } catch (const std::exception &error) {
            relabel(true);
            // Where the CPU raises for a bad value, a GPU's kernel asserts, and the process can use it no more.
            for (auto words : {"out of bounds", "out of range in self", "out of range:", "should be between"})
                device_asserted |= rules & ASSERTS && strstr(error.what(), words);
            TORCH_CHECK(!device_asserted, ASSERTED);
            throw;
        }
        relabel(true);
    }

    void operator()(const OperatorHandle &op, DispatchKeySet, Stack *stack) {
        const FunctionSchema &schema = op.schema();
        Call call = read(schema.arguments(), &*(stack->end() - schema.arguments().size()));
        check(call);
        const bool touches = !(rules & TOUCHES_NOTHING);
        if (touches) {
            TORCH_CHECK(!device_asserted, ASSERTED);
            catch_up();
            for (auto &operand : call.on_cards) note_use(operand.tensor.unsafeGetTensorImpl(), operand.written, name);
        }
        if (call.waits || rules & WAITS)
            TORCH_CHECK(!callbacks.host_wait(name), name, " called a synchronizing CUDA operation where none is allowed");
        run_on_cpu(op, call, stack);
        for (auto result = stack->end() - schema.returns().size(); result != stack->end(); result++)
            each_tensor(*result, [&](const at::Tensor &tensor) {
                auto is_it = [&](const Operand &operand) { return operand.tensor.is_same(tensor); };
                if (tensor.is_cuda() || std::ranges::any_of(call.on_host, is_it)) return;
                TORCH_CHECK_NOT_IMPLEMENTED(tensor.layout() == kStrided, "The emulator has no sparse tensors.");
                label(tensor, *call.card);
                if (touches) note_use(tensor.unsafeGetTensorImpl(), true, name);
            });
    }
};

// What torch asks of a device

// To torch's own C++, as to autograd, every card has one stream.
struct Guard : impl::NoOpDeviceGuardImpl<kCUDA> {
    Device getDevice() const override { return Device(kCUDA, *current_device()); }
    void uncheckedSetDevice(Device device) const noexcept override {
        if (device.has_index()) *current_device() = device.index();
    }
    void setDevice(Device device) const override { uncheckedSetDevice(device); }
    Device exchangeDevice(Device device) const override {
        const Device before = getDevice();
        setDevice(device);
        return before;
    }
    Stream getStream(Device device) const noexcept override {
        return Stream(Stream::DEFAULT, device.has_index() ? device : getDevice());
    }
    Stream getDefaultStream(Device device) const override { return getStream(device); }
    Stream getStreamFromGlobalPool(Device device, bool) const override { return getStream(device); }
    Stream exchangeStream(Stream stream) const noexcept override { return getStream(stream.device()); }
    DeviceIndex deviceCount() const noexcept override { return cards; }
    void record(void **, const Stream &, DeviceIndex, EventFlag) const override {}
    void block(void *, const Stream &) const override {}
    bool queryEvent(void *) const override { return true; }
};

struct Hooks : at::CUDAHooksInterface {
    void init() const override {}
    bool isBuilt() const override { return true; }
    bool isAvailable() const override { return true; }
    bool hasCUDA() const override { return true; }
    bool hasPrimaryContext(DeviceIndex) const override { return true; }
    DeviceIndex deviceCount() const override { return cards; }
    DeviceIndex getCurrentDevice() const override { return *::current_device(); }
    bool isPinnedPtr(const void *address) const override { return PinnedAllocator::holds(address); }
    Allocator *getPinnedMemoryAllocator() const override {
        static auto *allocator = new PinnedAllocator;
        return allocator;
    }
};

}  // namespace

extern "C" {

void install(int count) {
    cards = count;
    impl::registerDeviceGuard(kCUDA, new Guard);
    SetAllocator(kCUDA, new CardAllocator);
    new ((void *)&at::detail::getCUDAHooks()) Hooks;  // in the place of the empty ones that torch has made
}

void add_op(const char *name, int rules) {
    static auto *library = new torch::Library(torch::Library::IMPL, "aten", DispatchKey::CUDA, __FILE__, __LINE__);
    library->impl(name, torch::CppFunction::makeFromBoxedFunctor(std::make_unique<Kernel>(strdup(name), rules)));
}

void use_tensor(const TensorImpl *tensor, int writes, const char *op) { note_use(tensor, writes, op); }

void record_stream(const TensorImpl *tensor, int stream) { kept_for(tensor->unsafe_storage().data(), stream); }

}

// Makes a TensorFlow op of a class, through the stable C API, with float and double CPU kernels.
//
//   struct Scale {
//     static Signature Describe();
//     explicit Scale(const Attributes&);
//     template <typename T> void Run(Call&) const;  // may throw std::invalid_argument
//   };
//   const bool kRegistered = Register<Scale>();     // runs when the library is loaded
#pragma once

#include <memory>
#include <stdexcept>
#include <type_traits>
#include <vector>

#include "tensorflow_c_api.h"

namespace deel_style_lip {

// In the notation of TensorFlow's REGISTER_OP. The attribute `T: {float, double}` is added.
struct Signature {
  const char* name;
  std::vector<const char*> attributes, inputs, outputs;
};

template <typename T>
constexpr TF_DataType kDataType = std::is_same_v<T, float>    ? TF_FLOAT
                                  : std::is_same_v<T, double> ? TF_DOUBLE
                                                              : TF_BOOL;

using Status = std::unique_ptr<TF_Status, decltype(&TF_DeleteStatus)>;

inline Status NewStatus() { return {TF_NewStatus(), TF_DeleteStatus}; }

struct Attributes {
  TF_OpKernelConstruction* context;

  int32_t Integer(const char* name) const {
    const Status status = NewStatus();
    int32_t value = 1;
    TF_OpKernelConstruction_GetAttrInt32(context, name, &value, status.get());
    if (TF_GetCode(status.get()) != TF_OK) TF_OpKernelConstruction_Failure(context, status.get());
    return value;
  }
};

template <typename T>
struct Array {
  const T* data;  // row-major
  std::vector<int64_t> shape;
};

// One run of a kernel. The pointers that it hands out live as long as it does.
class Call {
 public:
  explicit Call(TF_OpKernelContext* context) : context_(context) {}

  int Inputs() const { return TF_NumInputs(context_); }

  template <typename T>
  Array<T> Input(int index) {
    TF_Tensor* tensor = nullptr;
    TF_GetInput(context_, index, &tensor, status_.get());
    Array<T> array{static_cast<const T*>(Hold(tensor)), {}};
    for (int i = 0; i < TF_NumDims(tensor); ++i) array.shape.push_back(TF_Dim(tensor, i));
    return array;
  }

  template <typename T>
  T* Output(int index, const std::vector<int64_t>& shape) {
    size_t bytes = sizeof(T);
    for (int64_t size : shape) bytes *= size;
    return static_cast<T*>(Hold(TF_AllocateOutput(context_, index, kDataType<T>, shape.data(),
                                                  shape.size(), bytes, status_.get())));
  }

  // It keeps no reference to the input, which would keep `OutputOver` from taking its memory.
  std::vector<int64_t> ShapeOf(int index) {
    std::vector<int64_t> shape = Input<void>(index).shape;
    held_.pop_back();
    return shape;
  }

  // The output takes the memory of the input with the same index, if nothing else reads that.
  template <typename T>
  T* OutputOver(int index, const std::vector<int64_t>& shape) {
    int taken = -1;
    return static_cast<T*>(Hold(TF_ForwardInputOrAllocateOutput(
        context_, &index, 1, index, shape.data(), shape.size(), &taken, status_.get())));
  }

  template <typename Op, typename T>
  static void Compute(void* op, TF_OpKernelContext* context) {
    Call call(context);
    try {
      return static_cast<const Op*>(op)->template Run<T>(call);
    } catch (const StatusIsSet&) {
    } catch (const std::invalid_argument& error) {
      TF_SetStatus(call.status_.get(), TF_INVALID_ARGUMENT, error.what());
    } catch (const std::exception& error) {
      TF_SetStatus(call.status_.get(), TF_INTERNAL, error.what());
    }
    TF_OpKernelContext_Failure(context, call.status_.get());
  }

 private:
  struct StatusIsSet {};  // thrown when TensorFlow has already said what failed

  void* Hold(TF_Tensor* tensor) {
    if (TF_GetCode(status_.get()) != TF_OK) throw StatusIsSet{};
    return TF_TensorData(held_.emplace_back(tensor, TF_DeleteTensor).get());
  }

  TF_OpKernelContext* context_;
  Status status_ = NewStatus();
  std::vector<std::unique_ptr<TF_Tensor, decltype(&TF_DeleteTensor)>> held_;
};

template <typename Op, typename T>
void RegisterKernel(const char* name, TF_Status* status) {
  TF_KernelBuilder* kernel = TF_NewKernelBuilder(
      name, "CPU",
      [](TF_OpKernelConstruction* context) -> void* { return new Op(Attributes{context}); },
      Call::Compute<Op, T>, [](void* op) { delete static_cast<Op*>(op); });
  TF_KernelBuilder_TypeConstraint(kernel, "T", kDataType<T>, status);
  TF_RegisterKernelBuilder(name, kernel, status);
}

// The op declares no shapes. A failure here shows in the check that Python runs after loading.
template <typename Op>
bool Register() {
  const Signature signature = Op::Describe();
  const Status status = NewStatus();
  TF_OpDefinitionBuilder* op = TF_NewOpDefinitionBuilder(signature.name);
  TF_OpDefinitionBuilderAddAttr(op, "T: {float, double}");
  for (const char* spec : signature.attributes) TF_OpDefinitionBuilderAddAttr(op, spec);
  for (const char* spec : signature.inputs) TF_OpDefinitionBuilderAddInput(op, spec);
  for (const char* spec : signature.outputs) TF_OpDefinitionBuilderAddOutput(op, spec);
  TF_OpDefinitionBuilderSetShapeInferenceFunction(op, TF_ShapeInferenceContextSetUnknownShape);
  TF_RegisterOpDefinition(op, status.get());
  RegisterKernel<Op, float>(signature.name, status.get());
  RegisterKernel<Op, double>(signature.name, status.get());
  return TF_GetCode(status.get()) == TF_OK;
}

}  // namespace deel_style_lip

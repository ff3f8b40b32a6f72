// The TensorFlow op around the core. It registers itself when the library is loaded.
#include <memory>
#include <stdexcept>
#include <string>

#include "power_iteration.h"
#include "tensorflow_c_api.h"

namespace deel_style_lip {
namespace {

constexpr char kOpName[] = "DeelStyleLipPowerIteration";

using Status = std::unique_ptr<TF_Status, decltype(&TF_DeleteStatus)>;
using Tensor = std::unique_ptr<TF_Tensor, decltype(&TF_DeleteTensor)>;

Status NewStatus() { return {TF_NewStatus(), TF_DeleteStatus}; }

struct Attributes {
  int32_t iterations = 1;
  int32_t threads = 1;
};

struct StatusIsSet {};  // thrown when TensorFlow has already said what failed

void* Create(TF_OpKernelConstruction* context) {
  auto* attributes = new Attributes;
  for (auto [name, value] : {std::pair{"iterations", &attributes->iterations},
                             std::pair{"threads", &attributes->threads}}) {
    const Status status = NewStatus();
    TF_OpKernelConstruction_GetAttrInt32(context, name, value, status.get());
    if (TF_GetCode(status.get()) != TF_OK) TF_OpKernelConstruction_Failure(context, status.get());
  }
  return attributes;
}

void Destroy(void* attributes) { delete static_cast<Attributes*>(attributes); }

template <typename T, TF_DataType kType>
void Run(const Attributes& attributes, TF_OpKernelContext* context, TF_Status* status) {
  std::vector<Tensor> held;
  auto hold = [&](TF_Tensor* tensor) {
    if (TF_GetCode(status) != TF_OK) throw StatusIsSet{};
    return held.emplace_back(tensor, TF_DeleteTensor).get();
  };
  auto input = [&](int index) {
    TF_Tensor* tensor = nullptr;
    TF_GetInput(context, index, &tensor, status);
    return hold(tensor);
  };
  auto data = [](TF_Tensor* tensor) { return static_cast<T*>(TF_TensorData(tensor)); };
  auto output = [&](int index, int64_t n) {
    return data(hold(TF_AllocateOutput(context, index, kType, &n, 1, n * sizeof(T), status)));
  };

  const int count = TF_NumInputs(context) / 2;
  T* sigmas = output(0, count);
  std::vector<Problem<T>> problems;
  for (int i = 0; i < count; ++i) {
    TF_Tensor *matrix = input(i), *start = input(count + i);
    if (TF_NumDims(matrix) != 2 || TF_NumDims(start) != 1 ||
        TF_Dim(start, 0) != TF_Dim(matrix, 1)) {
      throw std::invalid_argument("matrix " + std::to_string(i) +
                                  " must be 2-D, with one entry of its start vector per column");
    }
    const int64_t rows = TF_Dim(matrix, 0), cols = TF_Dim(matrix, 1);
    problems.push_back({data(matrix), rows, cols, data(start), sigmas + i, output(1 + i, rows),
                        output(1 + count + i, cols)});
  }
  PowerIteration(problems, attributes.iterations, attributes.threads);
}

template <typename T, TF_DataType kType>
void Compute(void* attributes, TF_OpKernelContext* context) {
  const Status status = NewStatus();
  try {
    return Run<T, kType>(*static_cast<Attributes*>(attributes), context, status.get());
  } catch (const StatusIsSet&) {
  } catch (const std::invalid_argument& error) {
    TF_SetStatus(status.get(), TF_INVALID_ARGUMENT, error.what());
  } catch (const std::exception& error) {
    TF_SetStatus(status.get(), TF_INTERNAL, error.what());
  }
  TF_OpKernelContext_Failure(context, status.get());
}

template <typename T, TF_DataType kType>
void RegisterKernel(TF_Status* status) {
  TF_KernelBuilder* kernel = TF_NewKernelBuilder(kOpName, "CPU", Create, Compute<T, kType>, Destroy);
  TF_KernelBuilder_TypeConstraint(kernel, "T", kType, status);
  TF_RegisterKernelBuilder(kOpName, kernel, status);
}

// A failure here shows in the check that Python runs after loading.
[[maybe_unused]] const bool kRegistered = [] {
  const Status status = NewStatus();
  TF_OpDefinitionBuilder* op = TF_NewOpDefinitionBuilder(kOpName);
  for (const char* spec :
       {"N: int >= 1", "T: {float, double}", "iterations: int >= 1", "threads: int >= 1"}) {
    TF_OpDefinitionBuilderAddAttr(op, spec);
  }
  for (const char* spec : {"matrices: N * T", "starts: N * T"}) {
    TF_OpDefinitionBuilderAddInput(op, spec);
  }
  for (const char* spec : {"sigmas: T", "lefts: N * T", "rights: N * T"}) {
    TF_OpDefinitionBuilderAddOutput(op, spec);
  }
  TF_OpDefinitionBuilderSetShapeInferenceFunction(op, TF_ShapeInferenceContextSetUnknownShape);
  TF_RegisterOpDefinition(op, status.get());
  RegisterKernel<float, TF_FLOAT>(status.get());
  RegisterKernel<double, TF_DOUBLE>(status.get());
  return true;
}();

}  // namespace
}  // namespace deel_style_lip

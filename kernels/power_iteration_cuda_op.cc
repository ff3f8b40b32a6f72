// The op's GPU kernel. TensorFlow's C API gives no stream for a CUDA device, so this file uses the
// C++ API, and its library serves only the version of TensorFlow that it was built against.
#include "power_iteration_cuda.h"
#include "power_iteration_op.h"
#include "tensorflow/core/framework/op_kernel.h"
#include "xla/stream_executor/stream.h"

namespace deel_style_lip {
namespace {

namespace tf = tensorflow;

// The counterpart of Call in op.h. A failure is thrown as its status.
struct GpuCall {
  tf::OpKernelContext* context;

  template <typename T>
  struct Array {
    const T* data;
    absl::InlinedVector<int64_t, 4> shape;
  };

  int Inputs() const { return context->num_inputs(); }

  template <typename T>
  Array<T> Input(int index) const {
    const tf::Tensor& tensor = context->input(index);
    return {static_cast<const T*>(tensor.data()), tensor.shape().dim_sizes()};
  }

  template <typename T>
  T* Output(int index, const tf::TensorShape& shape) const {
    tf::Tensor* tensor = nullptr;
    if (auto status = context->allocate_output(index, shape, &tensor); !status.ok()) throw status;
    return static_cast<T*>(tensor->data());
  }
};

template <typename T>
class PowerIterationKernel : public tf::OpKernel {
 public:
  explicit PowerIterationKernel(tf::OpKernelConstruction* context) : OpKernel(context) {
    OP_REQUIRES_OK(context, context->GetAttr("iterations", &iterations_));
  }

  void Compute(tf::OpKernelContext* context) override {
    try {
      GpuCall call{context};
      const std::vector<Problem<T>> problems = ProblemsOf<T>(call);
      // Freed while the launches are pending, as is usual: its next user is on the same stream.
      tf::Tensor scratch;
      auto allocate = [&](int64_t bytes) {
        const absl::Status status = context->allocate_temp(tf::DT_UINT8, {bytes}, &scratch);
        return status.ok() ? scratch.data() : throw status;
      };
      void* stream = context->op_device_context()->stream()->platform_specific_handle().stream;
      const char* error =
          PowerIterationOnGpu(problems, iterations_, static_cast<CUstream_st*>(stream), allocate);
      if (error) context->SetStatus(absl::InternalError(error));
    } catch (const absl::Status& status) {
      context->SetStatus(status);
    } catch (const std::invalid_argument& error) {
      context->SetStatus(absl::InvalidArgumentError(error.what()));
    }
  }

 private:
  int iterations_ = 1;
};

REGISTER_KERNEL_BUILDER(Name(kPowerIterationOp).Device(tf::DEVICE_GPU).TypeConstraint<float>("T"),
                        PowerIterationKernel<float>);
REGISTER_KERNEL_BUILDER(Name(kPowerIterationOp).Device(tf::DEVICE_GPU).TypeConstraint<double>("T"),
                        PowerIterationKernel<double>);

}  // namespace
}  // namespace deel_style_lip

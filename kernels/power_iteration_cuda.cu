// A block keeps a few rows in registers for both products, so a step reads the matrix once. A small
// matrix stays with one block for all its steps. A large one is cut into chunks of rows, whose sums
// a second launch adds in a fixed order. Rows too long for a block are also cut into panels of
// columns, and only those are read twice.
#include <cuda_runtime.h>

#include <algorithm>
#include <limits>

#include "power_iteration_cuda.h"

namespace deel_style_lip {
namespace {

constexpr int kWarp = 32, kThreads = 512;
constexpr int64_t kSmallBytes = 384 << 10;  // one block reads this in the time of two launches
constexpr int64_t kLeastChunkBytes = 64 << 10;
template <typename T>
constexpr int kHeld = 128 / sizeof(T);  // matrix entries in one thread's registers
template <typename T>
constexpr int kPanel = kHeld<T> * kThreads;
template <typename T>
constexpr T kTiny = std::numeric_limits<T>::min();

template <typename T>
struct Job : Problem<T> {
  T* sums;   // chunks x cols: each chunk's A' * left, divided by its peak
  T* peaks;  // chunks: the largest magnitude in each chunk's part of left
  T* dots;   // panels x rows, if there are several panels
  int chunks, panels;
  int first_sweep, first_gather;  // its first block in each of the two launches
};

struct Sum {
  template <typename T>
  __device__ T operator()(T a, T b) const { return a + b; }
};
struct Max {
  template <typename T>
  __device__ T operator()(T a, T b) const { return fmax(a, b); }
};

// Combines x[0..kCount) over the threads whose numbers differ only in the bits from `first` up to
// `last`, both powers of two. They all get the same result.
template <int kCount, typename T, typename Op>
__device__ __forceinline__ void Across(T* x, int first, int last, Op op) {
  for (int bit = first; bit < min(last, kWarp); bit *= 2) {
#pragma unroll
    for (int n = 0; n < kCount; ++n) x[n] = op(x[n], __shfl_xor_sync(~0u, x[n], bit));
  }
  first = max(first, kWarp);
  if (first >= last) return;
  __shared__ T board[kCount][kThreads];
#pragma unroll
  for (int n = 0; n < kCount; ++n) board[n][threadIdx.x] = x[n], x[n] = 0;
  __syncthreads();
  const int base = threadIdx.x & ~(last - first);
#pragma unroll 2
  for (int t = base; t < base + last; t += first) {
#pragma unroll
    for (int n = 0; n < kCount; ++n) x[n] = op(x[n], board[n][t]);
  }
  __syncthreads();
}

// A magnitude that can be divided by: it and its reciprocal are normal numbers.
template <typename T>
__device__ T Clamped(T peak) {
  return fmin(fmax(peak, kTiny<T>), 1 / (4 * kTiny<T>));
}

template <typename T>
__device__ T Peak(const T* x, int64_t n) {
  T peak = 0;
#pragma unroll 8
  for (int64_t i = threadIdx.x; i < n; i += kThreads) peak = fmax(peak, fabs(x[i]));
  Across<1>(&peak, 1, kThreads, Max{});
  return Clamped(peak);
}

// The norm of a vector as peak * length, neither of which overflows. The whole block computes it.
template <typename T>
struct Norm {
  T peak, length, shrink, stretch;

  __device__ Norm(const T* x, int64_t n) : peak(Peak(x, n)), shrink(1 / peak) {
    double squares = 0;
#pragma unroll 8
    for (int64_t i = threadIdx.x; i < n; i += kThreads) {
      const T scaled = x[i] * shrink;
      squares += scaled * scaled;
    }
    Across<1>(&squares, 1, kThreads, Sum{});
    length = sqrt(squares);
    stretch = length == 0 ? 1 : 1 / length;
  }

  __device__ T Unit(T entry) const { return entry * shrink * stretch; }
};

// left = A * unit(right) and sums = A' * left / peak, on one chunk and panel. A team of threads
// shares each row, kColumns entries to a thread. With `only_dots`, it stops at the panel's share
// of the first product.
template <int kColumns, typename T>
__device__ __forceinline__ void SweepAs(const Job<T>& job, int chunk, int panel, bool only_dots) {
  constexpr int kRows = kHeld<T> / kColumns;
  const int64_t offset = int64_t{panel} * kPanel<T>;
  const int cols = min(job.cols - offset, int64_t{kPanel<T>});
  int team = kColumns > 4 ? kWarp : 1;
  while (team * kColumns < cols) team *= 2;
  const int teams = kThreads / team, member = threadIdx.x % team;
  const int stride = kColumns > 4 ? kWarp : team;
  const int column = member / stride * stride * kColumns + member % stride;
  const int mine = (cols - column + stride - 1) / stride;  // how many of its columns exist

  const Norm<T> norm(job.right, job.cols);
  T right[kColumns], sum[kColumns] = {};
#pragma unroll
  for (int k = 0; k < kColumns; ++k) {
    right[k] = k < mine ? norm.Unit(job.right[offset + column + k * stride]) : 0;
  }
  T peak = kTiny<T>, shrink = 1 / peak;
  auto raise_peak = [&](T candidate) {  // sigma squared may not fit in T
    if (!(candidate > peak)) return;
    const T last = peak;
    shrink = 1 / (peak = Clamped(candidate));
#pragma unroll
    for (int k = 0; k < kColumns; ++k) sum[k] *= last * shrink;
  };

  const int64_t end = job.rows * (chunk + 1) / job.chunks;
  for (int64_t top = job.rows * chunk / job.chunks; top < end; top += teams * kRows) {
    const int64_t row = top + threadIdx.x / team;
    T a[kRows][kColumns], dot[kRows] = {};
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      const T* entries = job.matrix + (row + r * teams) * job.cols + offset + column;
      const int count = row + r * teams < end ? mine : 0;
#pragma unroll
      for (int k = 0; k < kColumns; ++k) a[r][k] = k < count ? __ldg(entries + k * stride) : 0;
    }
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      if (job.panels == 1 || only_dots) {
#pragma unroll
        for (int k = 0; k < kColumns; ++k) dot[r] += a[r][k] * right[k];
      } else if (row + r * teams < end) {
#pragma unroll 1
        for (int p = member; p < job.panels; p += team) {
          dot[r] += job.dots[p * job.rows + row + r * teams];
        }
      }
    }
    Across<kRows>(dot, 1, team, Sum{});
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      if (member == 0 && row + r * teams < end && (only_dots || panel == 0)) {
        (only_dots ? job.dots + panel * job.rows : job.left)[row + r * teams] = dot[r];
      }
      raise_peak(fabs(dot[r]));
#pragma unroll
      for (int k = 0; k < kColumns; ++k) sum[k] += dot[r] * shrink * a[r][k];
    }
  }
  if (only_dots) return;

  T highest = peak;
  Across<1>(&highest, team, kThreads, Max{});
  raise_peak(highest);
#pragma unroll
  for (int k = 0; k < kColumns; k += 4) Across<4>(sum + k, team, kThreads, Sum{});
#pragma unroll
  for (int k = 0; k < kColumns; ++k) {
    if (threadIdx.x < team && k < mine) {
      job.sums[chunk * job.cols + offset + column + k * stride] = sum[k];
    }
  }
  if (job.peaks && panel == 0 && threadIdx.x == 0) job.peaks[chunk] = peak;
}

template <typename T>
__device__ __forceinline__ void Sweep(const Job<T>& job, int chunk, int panel, bool only_dots) {
  if (job.cols <= 4 * kWarp) return SweepAs<4>(job, chunk, panel, only_dots);
  if (job.cols <= 4 * kThreads) return SweepAs<8>(job, chunk, panel, only_dots);
  SweepAs<kHeld<T>>(job, chunk, panel, only_dots);
}

// The job that this block belongs to, copied to shared memory to spare registers.
template <typename T, typename First>
__device__ const Job<T>& OwnJob(const Job<T>* jobs, int count, First first_block) {
  __shared__ Job<T> job;
  if (threadIdx.x == 0) {
    int low = 0;
    for (int high = count; high - low > 1;) {
      const int middle = (low + high) / 2;
      (first_block(middle) <= blockIdx.x ? low : high) = middle;
    }
    job = jobs[low];
  }
  __syncthreads();
  return job;
}

// One block a job: chooses the start and, for a small matrix, takes all the steps.
template <typename T>
__global__ __launch_bounds__(kThreads, 1) void Begin(const Job<T>* jobs, int iterations) {
  const Job<T>& job = OwnJob(jobs + blockIdx.x, 1, [](int) { return 0; });
  const bool zero = Norm<T>(job.start, job.cols).length == 0;
  for (int64_t j = threadIdx.x; j < job.cols; j += kThreads) {
    job.right[j] = zero ? static_cast<T>(sin((j + 1.0) * (j + 1.0))) : job.start[j];
  }
  for (int step = 0; !job.peaks && step < iterations; ++step) {
    __syncthreads();
    Sweep(job, 0, 0, false);
  }
}

template <typename T>
__global__ __launch_bounds__(kThreads, 1) void SweepChunks(const Job<T>* jobs, int count,
                                                           bool only_dots) {
  const Job<T>& job = OwnJob(jobs, count, [&](int i) { return jobs[i].first_sweep; });
  const int block = blockIdx.x - job.first_sweep;
  if (job.panels > 1 || !only_dots) Sweep(job, block / job.panels, block % job.panels, only_dots);
}

// One block for each kWarp columns: right = the chunks' sums, brought to their highest peak.
template <typename T>
__global__ __launch_bounds__(kThreads) void Gather(const Job<T>* jobs, int count) {
  const Job<T>& job = OwnJob(jobs, count, [&](int i) { return jobs[i].first_gather; });
  const int64_t j = int64_t{blockIdx.x - job.first_gather} * kWarp + threadIdx.x % kWarp;
  const T shrink = 1 / Peak(job.peaks, job.chunks);
  T total = 0;
#pragma unroll 4
  for (int c = threadIdx.x / kWarp; c < job.chunks; c += kThreads / kWarp) {
    if (j < job.cols) total += job.peaks[c] * shrink * job.sums[c * job.cols + j];
  }
  Across<1>(&total, kWarp, kThreads, Sum{});
  if (threadIdx.x < kWarp && j < job.cols) job.right[j] = total;
}

// One block a job. It finds right = A' * left / peak(left).
template <typename T>
__global__ __launch_bounds__(kThreads) void Finish(const Job<T>* jobs) {
  const Job<T> job = jobs[blockIdx.x];
  auto normalize = [](T* x, int64_t n) {
    const Norm<T> norm(x, n);
#pragma unroll 8
    for (int64_t i = threadIdx.x; i < n; i += kThreads) x[i] = norm.Unit(x[i]);
    return norm;
  };
  const Norm<T> left = normalize(job.left, job.rows), right = normalize(job.right, job.cols);
  if (threadIdx.x == 0) *job.sigma = right.length * left.stretch * right.peak;
}

// Jobs travel as a kernel's argument, since a copy from pageable memory may wait for the stream.
template <typename T>
struct Parcel {
  static constexpr int kSize = 4000 / sizeof(Job<T>);
  Job<T> jobs[kSize];
};

template <typename T>
__global__ void Deliver(const __grid_constant__ Parcel<T> parcel, Job<T>* jobs) {
  jobs[threadIdx.x] = parcel.jobs[threadIdx.x];
}

int64_t CeilDiv(int64_t a, int64_t b) { return (a + b - 1) / b; }

}  // namespace

template <typename T>
const char* PowerIterationOnGpu(const std::vector<Problem<T>>& problems, int iterations,
                                CUstream_st* stream, const Allocate& allocate) {
  if (problems.empty()) return nullptr;
  int device, processors;
  cudaError_t error = cudaGetDevice(&device);
  if (!error) error = cudaDeviceGetAttribute(&processors, cudaDevAttrMultiProcessorCount, device);
  if (error) return cudaGetErrorString(error);

  std::vector<Job<T>> jobs;
  for (const Problem<T>& p : problems) jobs.push_back({p, p.right, nullptr, nullptr, 1, 1, 0, 0});
  auto bytes = [](const Job<T>& job) -> int64_t { return job.rows * job.cols * sizeof(T); };
  const auto small = std::stable_partition(jobs.begin(), jobs.end(), [&](const Job<T>& job) {
    return bytes(job) > kSmallBytes || job.cols > kPanel<T>;
  });
  const int count = jobs.size(), large = small - jobs.begin();

  // The large matrices are shared out evenly, so that their blocks fill whole waves.
  int64_t total = 0, entries = 0, pieces = 0;
  for (auto job = jobs.begin(); job != small; ++job) {
    total += bytes(*job);
    pieces += job->panels = CeilDiv(job->cols, kPanel<T>);
  }
  const int64_t slots = processors * CeilDiv(2 * pieces, processors) - pieces + 1;
  const int64_t share = std::max(CeilDiv(total, slots), kLeastChunkBytes);
  auto scratch = [](const Job<T>& job) {
    return job.chunks * (job.cols + 1) + (job.panels > 1 ? job.panels * job.rows : 0);
  };
  int sweeps = 0, gathers = 0;
  for (auto job = jobs.begin(); job != small; ++job) {
    job->chunks = std::max<int64_t>(CeilDiv(bytes(*job), share * job->panels), 1);
    job->first_sweep = sweeps, sweeps += job->chunks * job->panels;
    job->first_gather = gathers, gathers += CeilDiv(job->cols, kWarp);
    entries += scratch(*job);
  }

  auto* on_device = static_cast<Job<T>*>(allocate(count * sizeof(Job<T>) + entries * sizeof(T)));
  if (!on_device) return "out of memory";
  T* unused = reinterpret_cast<T*>(on_device + count);
  for (auto job = jobs.begin(); job != small; unused += scratch(*job++)) {
    job->sums = unused;
    job->peaks = job->sums + job->chunks * job->cols;
    job->dots = job->peaks + job->chunks;
  }

  auto launch = [&](auto kernel, int blocks, int threads, auto... arguments) {
    cudaLaunchConfig_t config{};
    config.gridDim = blocks, config.blockDim = threads, config.stream = stream;
    if (!error) error = cudaLaunchKernelEx(&config, kernel, arguments...);
  };
  for (int first = 0; first < count; first += Parcel<T>::kSize) {
    Parcel<T> parcel{};
    const int size = std::min(count - first, Parcel<T>::kSize);
    std::copy_n(&jobs[first], size, parcel.jobs);
    launch(Deliver<T>, 1, size, parcel, on_device + first);
  }
  launch(Begin<T>, count, kThreads, on_device, iterations);
  for (int step = 0; large > 0 && step < iterations; ++step) {
    if (pieces > large) launch(SweepChunks<T>, sweeps, kThreads, on_device, large, true);
    launch(SweepChunks<T>, sweeps, kThreads, on_device, large, false);
    launch(Gather<T>, gathers, kThreads, on_device, large);
  }
  launch(Finish<T>, count, kThreads, on_device);
  return error ? cudaGetErrorString(error) : nullptr;
}

template const char* PowerIterationOnGpu(const std::vector<Problem<float>>&, int, CUstream_st*,
                                         const Allocate&);
template const char* PowerIterationOnGpu(const std::vector<Problem<double>>&, int, CUstream_st*,
                                         const Allocate&);

}  // namespace deel_style_lip

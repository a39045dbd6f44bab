extern "C" __global__ void __launch_bounds__(64, 1)
scale_kernel(float* x, int x_shape0, float* y, float factor) {  // kernels.py:8
  const int thread_id = (int)threadIdx.x;  // kernels.py:9
  const int n = x_shape0;  // kernels.py:7
  const int i = (int)blockIdx.x * 64 + thread_id;  // kernels.py:9
  if (i < n) {  // kernels.py:10
    y[i] = x[i] * factor;  // kernels.py:11
  }
}

extern "C" __global__ void __launch_bounds__(64, 1)
increment_kernel(float* x, int x_shape0) {  // kernels.py:15
  const int thread_id = (int)threadIdx.x;  // kernels.py:16
  const int i = (int)blockIdx.x * 64 + thread_id;
  if (i < x_shape0) {  // kernels.py:17
    x[i] += 1.0f;  // kernels.py:18
  }
}

# These run the probe kernels of tests/device.
set_target_properties(test_gpu_port test_gpu_simulator PROPERTIES LINK_LIBRARIES mr_harness)
